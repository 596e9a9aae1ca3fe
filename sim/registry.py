"""The built-in methods and baselines. To add one, define a `sim.method.Method` in a module and list it here."""

# By name: the import path of the `Method`, and its default dataset.
METHODS = {
    "onoc": ("sim.methods.onoc:METHOD", "digits"),
    "dmlp": ("sim.methods.dmlp:METHOD", "breast-cancer"),
    "dmlp-blind": ("sim.methods.dmlp:ENCRYPTED_METHOD", "breast-cancer"),
    "fedavg": ("sim.methods.fedavg.method:FEDAVG", "digits"),
    "fedprox": ("sim.methods.fedavg.method:FEDPROX", "digits"),
    "fedavg-head": ("sim.methods.fedavg.method:FEDAVG_HEAD", "digits"),
    "class-means": ("sim.methods.closed_form:CLASS_MEANS", "digits"),
    "ridge-head": ("sim.methods.closed_form:RIDGE_HEAD", "digits"),
    "dp-fedavg": ("sim.methods.fedavg.method:PRIVATE_FEDAVG", "digits"),
    "dp-gd": ("sim.methods.private_gradient_descent:METHOD", "digits"),
    "split": ("sim.methods.split:METHOD", "breast-cancer"),
}
CLASSIFIERS = {"onoc", "onoc-paper", "class-means", "dp-gd"}  # The methods and variants that cannot do regression.
SIMPLE_PROTOCOL = "simple"  # The protocol name that the messages of every `simple_method` carry.


def is_custom_method(name: str) -> bool:
    """Return whether `name` refers to the user's code, as module:name."""
    return ":" in name
