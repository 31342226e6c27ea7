"""How much of a run is checked. A check takes about a second, and its arguments take memory."""

# The most signatures of one rule. A signature is the shapes and dtypes of the array arguments.
SIGNATURES = 8
# For one signature, the most calls under autodiff, and also the most that are only evaluated.
SAMPLES = 4
# The most of those that come from one test, so that other tests can contribute too.
SAMPLES_PER_TEST = 2
# Beyond those, the most calls of one signature that are kept at each of the steps 2, 4, 8, ...
SAMPLES_PER_STEP = 2
# A call is also kept if it has new settings: other flags, or another closure from the same
# factory. This is the most sets of settings for one rule.
SETTINGS = 16
# The most Python objects to visit among those that a rule's functions hold. A layer has far fewer.
OBJECTS_SEARCHED = 512
# A NumPy array that a rule closes over is copied if it is no larger. Larger ones are data sets.
CLOSED_OVER_BYTES = 2**26
# The total size of all the arrays that are copied for rules.
BYTES = 2 * 2**30

# For each place that takes a gradient, this many sampled steps are kept: the first and the latest.
GRADIENT_SAMPLES = 3
# And this many steps that may be the overflow of a loss scale, until they have been examined.
OVERFLOW_SUSPECTS = 2
# With the two steps whose gradient was not finite, that bounds the copies of a loss's inputs.
COPIES_OF_GRADIENT_INPUTS = GRADIENT_SAMPLES + OVERFLOW_SUSPECTS + 2
# Of a small model, as many samples and as many suspects are kept as fit in this many bytes.
SMALL_COPIES_BYTES = 2**26
MOST_SMALL_COPIES = 20  # The samples of a million steps.
# The most functions whose closures may hold a loss's inputs: the loss, its wrappers and helpers.
FUNCTIONS_SEARCHED = 64
# The most Python objects to visit for other tracers. A training state has some for each leaf.
OBJECTS_AROUND_LOSS = 2**14
