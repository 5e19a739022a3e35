"""What each environment checks of the public names that it can import."""

import pytest

from tests.api import calls, docstrings, released


class PublicNames:
    environment: str

    def test_released_names_and_parameters_remain(self):
        assert released.breaks(self.environment) == []

    def test_calls_in_the_docs_fit_the_code(self):
        assert calls.untrue_calls_in_docs(self.environment) == []

    def test_each_has_a_docstring_that_names_its_arguments(self):
        assert docstrings.undocumented(self.environment) == []

    def test_examples_in_docstrings_parse(self):
        docstrings.parse_examples(self.environment)

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
    def test_examples_in_docstrings_are_true(self, tmp_path, monkeypatch):
        assert [*docstrings.failing_examples(self.environment, tmp_path, monkeypatch)] == []
