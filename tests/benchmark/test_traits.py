"""Reading the TRAITS that a script declares."""

import dataclasses
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from benchmark.common.cli import ToolError
from benchmark.common.traits import Traits, read_traits


def traits_of(source):
    Path("fork.py").write_text(source)
    return read_traits(Path("fork.py"))


def test_what_is_not_declared_has_its_default():
    assert traits_of("TRAITS = {}") == traits_of("# TRAITS = {'memory': True}\nbuffer_size = 1") == Traits()
    assert traits_of("TRAITS: dict = {'memory': True}\nprint(TRAITS['memory'])") == Traits(memory=True)


def test_the_script_is_not_executed():
    assert traits_of("raise SystemExit\nTRAITS = {'peer': 'a2c'}") == Traits(peer="a2c")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("TRAITS = {'async': True}", "TRAITS of fork.py, 'async' is unknown. Use one of: objective, memory"),
        ("TRAITS = {'objective': 'mean'}", "'objective' is 'mean'.*'discounted' or 'average'"),
        ("TRAITS = {'peer': 'PPO'}", "'peer' is 'PPO'.*'ppo', .* None"),
        ("TRAITS = {'memory': 'False'}", "'memory' is 'False'.*boolean"),
        ("TRAITS = {'speed_flags': '--x=0'}", "'speed_flags' is '--x=0'.*list"),
        ("TRAITS = {'peer': 'sac'}", "the peer 'sac' needs 'off_policy' to be True"),
        ("TRAITS = {'peer': 'ppo', 'off_policy': True}", "the peer 'ppo' needs 'off_policy' to be False"),
        ("TRAITS = ['memory']", "a dict of plain values"),
        ("TRAITS = {'memory': size > 0}", "a dict of plain values"),
        ("if True:\n    TRAITS = {}", "at the top level"),
        ("TRAITS = {}\nTRAITS |= {'memory': True}", "Set them once"),
        ("TRAITS = {}\nTRAITS['memory'] = True", "Set them once"),
        ("TRAITS = {}\nTRAITS.update(memory=True)", "Set them once"),
        ("\nTRAITS = {", "fork.py is not valid Python: .* line 2"),
    ],
)
def test_a_wrong_declaration_is_refused(source, message):
    with pytest.raises(ToolError, match=message):
        traits_of(source)


NAMES = st.sampled_from([field.name for field in dataclasses.fields(Traits)])
VALUES = st.sampled_from([True, False, None, 0, "average", "ppo", "dqn", [], ["--x"], [1], {}])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_dict_is_read_as_written_or_refused_by_name(declared):
    try:
        traits = traits_of(f"TRAITS = {declared}")
    except ToolError as error:
        assert any(name in str(error) for name in declared)
    else:
        assert vars(traits) == vars(Traits()) | declared
