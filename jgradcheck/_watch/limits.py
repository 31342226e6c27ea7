"""How much of a run is checked. A check takes about a second, and its arguments take memory."""

SIGNATURES = 8  # Distinct sets of shapes and dtypes, for one rule.
SAMPLES = 4  # For one signature: calls under autodiff, and as many that are only evaluated.
SAMPLES_PER_TEST = 2  # Of those, so that several tests have a say.
SETTINGS = 16  # For one rule: sets of flags and closures that get a sample, beyond those above.
OBJECTS_SEARCHED = 512  # In what a rule's functions hold. A layer's own state takes far fewer.
BYTES = 2 * 2**30  # Of all the arrays that are copied.
