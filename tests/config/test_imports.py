import pytest

from actorlearner.config import imports
from actorlearner.errors import UsageError


@pytest.mark.parametrize("name", ["adam", "torch.optim.SGD", "resize=84x84", "runs/a", "runs/12:30", r"C:\runs\a"])
def test_a_word_or_a_path_is_a_plain_name(name):
    assert imports.is_plain_name(name)


@pytest.mark.parametrize("code", ["mine:Net", "a.b:Outer.Inner", "nets/mine.py:Net", "<object> Net", dict, len])
def test_an_import_path_or_an_object_is_code(code):
    assert not imports.is_plain_name(code)


def test_a_folder_that_exists_is_no_import_path(tmp_path):
    (folder := tmp_path / "try:two").mkdir()
    assert imports.is_plain_name(str(folder))


def test_a_missing_extra_is_bad_input_and_a_failed_import():
    imports.require_extra("there", "reading", "json")
    with pytest.raises(UsageError, match=r"flying needs the `wings` extra.*pip install '.\[wings\]'") as raised:
        imports.require_extra("wings", "flying", "json", "no_such_wings")
    assert isinstance(raised.value, ImportError)
