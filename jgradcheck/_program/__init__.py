"""Everything that reads, runs or edits jaxprs.

There are four folders. Each imports only from itself and from those listed before it.

- `core` traces a function, walks its jaxpr, and says what each equation is.
- `interpreters` run a jaxpr again, in float64 or with its values recorded.
- `transforms` make edited copies of a jaxpr.
- `analyses` answer questions about a jaxpr.

These terms are used throughout:

- A *leaf* is one array among the arguments that are differentiated.
- *The point* is the arguments that the user gave. Finite differences evaluate at points near it.
- To *widen* a program is to evaluate it with every float in float64.
- An *opaque operation* is one that cannot be widened, such as a callback. It keeps its dtype.
- A *rule* is a custom derivative, such as a `jax.custom_vjp`. A *stop* is a `stop_gradient`.
- A *seed* is the cotangent or tangent that autodiff starts from.
- A *trip* is one iteration of a loop.
- A *mask* is an integer used as a set of bits, usually with bit i for leaf i.
"""
