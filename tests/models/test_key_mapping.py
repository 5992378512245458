import pytest

from quantkit.models import compat
from quantkit.models.key_mapping import find_routes
from quantkit.models.roles import roles_in
from tests.support import tiny_model

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(("axis", "half", "packs"), [(0, (80, 96), True), (1, (160, 48), False)])
def test_only_a_rule_that_keeps_channels_whole_takes_packed_weights(monkeypatch, axis, half, packs):
    rule = compat.WeightConverter(["left", "right"], "up_proj", [compat.Concatenate(axis)])
    monkeypatch.setattr(compat, "get_model_conversion_mapping", lambda _: [rule])
    model = tiny_model("llama")
    shapes = {UP.replace("up_proj", side): half for side in ("left", "right")}
    (route,) = find_routes(model, roles_in(model), shapes)
    assert route.targets == [UP]
    assert route.obstacle == ("" if packs else "transformers mixes its channels on loading")
