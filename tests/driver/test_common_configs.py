def test_the_best_candidates_are_measured_on_every_shape_once(farm):
    campaign = farm.campaign(
        {"toy": "searched", "fastest": 7, "common": 2},
        {"toy": "hurried", "budget": {"trials": 2}, "common": 2},
        {"toy": "follower", "after": "searched", "budget": {"trials": 2}, "common": 2},
        {"toy": "apart", "budget": {"trials": 2}},
        hardware="interpreter",
    )
    assert farm.json("tune", campaign)["measured"] == 8 + 3 + 3 + 2
    tried = {name: set() for name in ("searched", "hurried", "follower", "apart")}
    for trial in farm.records("trial"):
        tried[trial["name"]].add(trial["candidate"]["n"])
    assert (tried["hurried"], tried["follower"], tried["apart"]) == ({0, 1, 7}, {0, 1, 7}, {0, 1})
    assert farm.json("tune", campaign)["measured"] == 0
