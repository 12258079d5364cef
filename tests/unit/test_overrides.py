import pytest

import meshstore as ts
from meshstore.integrations._overrides import check_overrides


class Framework:
    def run(self):
        return [self._save(step) for step in range(3)]

    def _save(self, step):
        pass

    def _forgotten(self):
        pass


def test_methods_that_are_as_they_were_pass():
    check_overrides("torch", "2.0", Framework, {"_save": "self, step"}, [Framework])
    check_overrides("torch", "2.0", Framework, {"_forgotten": "self"})


@pytest.mark.parametrize(
    ("methods", "change"),
    [
        ({"_load": "self"}, "Framework._load is gone"),
        ({"_save": "self"}, r"Framework._save takes \(self, step\), not \(self\)"),
        ({"_forgotten": "self"}, "Framework._forgotten is no longer called"),
    ],
)
def test_a_change_is_named_with_the_tested_release(methods, change):
    with pytest.raises(ts.InvalidValueError, match=f"{change}. Install torch==2.0"):
        check_overrides("torch", "2.0", Framework, methods, [Framework])
