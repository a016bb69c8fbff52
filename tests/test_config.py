import pytest

import ttt


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rule", ["lora", None]),
        ("layers", [[], [0, 0], [-1], [1.5], "0,6", 6, [True]]),
        ("chunk", [0, -4, 2.5, "8", True]),
        ("lr", [-1, float("nan"), float("inf"), "0.1"]),
        ("target", ["logits"]),
        ("proj", ["false", 1]),
        ("clip", [0]),
        ("prior_strength", [0, None]),
        ("forgetting", [-0.1]),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, values):
    for value in values:
        with pytest.raises(ttt.ConfigError) as caught:
            ttt.TTTConfig(**{name: value})
        assert f"`{name}`" in str(caught.value)
        assert repr(value) in str(caught.value)


def test_layers_are_sorted_and_may_be_any_iterable():
    assert ttt.TTTConfig(layers=range(12, -1, -6)) == ttt.TTTConfig(layers=[0, 6, 12])
