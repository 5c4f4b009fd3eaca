"""A real fault for each remedy, with the changes that the remedy asks for."""

from support.remedies import autograd, data, files, out_of_step, packages, precision, processes, sharding

CASES = [
    case
    for module in (out_of_step, autograd, sharding, precision, data, files, packages, processes)
    for case in module.CASES
]
