import pytest

from exporters.constraints import evaluate_constraint, require_constraints
from exporters.errors import InputError


def test_violation_names_the_axis_and_its_size():
    require_constraints(["shape['x'][1] <= 9"], {"x": (2, 9)})
    with pytest.raises(InputError, match="<= 9, but axis 1 of x is 10"):
        require_constraints(["shape['x'][1] <= 9"], {"x": (2, 10)})


@pytest.mark.parametrize("constraint", ["abs(1) == 1", "2 ** 3 == 8", "shape.keys"])
def test_other_python_syntax_is_refused(constraint):
    with pytest.raises(InputError, match="invalid size constraint"):
        evaluate_constraint(constraint, {})
