from bus_seg import load_results
from tests.support import TINY, run_cli, write_busi, write_uclm


def test_each_database_is_scored_whole_by_a_model_of_the_other(tmp_path):
    write_busi(tmp_path / "data/first", each=8)
    write_uclm(tmp_path / "data/second")
    data = ["dataset=busi,uclm", "combine=[busi,uclm]", f"data_dir={tmp_path / 'data'}"]
    run_cli("train", "experiment=cross_database", *TINY, *data, "steps=2", "report=false", f"out={tmp_path / 'runs'}")
    results = load_results(tmp_path / "runs").query("dataset != train_dataset").set_index("dataset")
    assert results["train_dataset"].to_dict() == {"busi": "uclm", "uclm": "busi"}
    assert results["n_lesion"].to_dict() == {"busi": 16, "uclm": 12}
