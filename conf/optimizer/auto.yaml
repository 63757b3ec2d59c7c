# The module chooses.
