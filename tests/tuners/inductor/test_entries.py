import pytest

from farm.campaign.plan import plan_campaign
from farm.errors import InputError


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("space: {max_fusion_sise: [4]}", "did you mean 'max_fusion_size'"),
        ("space: {max_fusion_size: [true]}", "max_fusion_size should be a positive integer"),
        ("space: {fusion_order: best}", "roofline or nearest"),
        ("shapes: [{rows: 4}]", "unknown key 'rows'"),
        ("fusion_trials: 0", "fusion_trials"),
    ],
)
def test_a_bad_entry_is_refused_without_running_the_model(tmp_path, keys, complaint):
    (tmp_path / "net.py").write_text("def net():\n    raise SystemExit\n")
    (tmp_path / "campaign.yaml").write_text(f"workloads:\n  - inductor: net.py:net\n    {keys}\n")
    with pytest.raises(InputError, match=complaint):
        plan_campaign(tmp_path / "campaign.yaml")
