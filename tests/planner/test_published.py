"""Compares the step time model with published measurements."""

import statistics

import numpy as np
import planner_published as published
import pytest

from fivefold.planner.cluster import load_builtin_cluster


@pytest.fixture(scope="module")
def runs(shared):
    return published.read_playbook_runs(shared / "measured")


def test_the_top_pick_and_the_speeds_agree_with_the_playbook(runs):
    speeds = published.predict_speeds(runs, load_builtin_cluster("aws-p5"))
    assert statistics.mean(published.score_top_picks(runs, speeds).values()) >= 0.9
    assert np.median(published.compute_relative_errors(runs, speeds)[published.select_intra_node_runs(runs)]) <= 0.1


def test_every_successful_run_is_estimated_to_fit(shared):
    all_runs = published.read_playbook_runs(shared / "measured", includes_flagged=True)
    assert len(all_runs) > 750
    assert [
        str(estimate.candidate)
        for estimate in published.iterate_estimates(all_runs, load_builtin_cluster("aws-p5"))
        if not estimate.fits
    ] == []


def test_data_sheet_estimates_approximate_llm_foundry(shared):
    for name, foundry_runs in published.read_foundry_runs(shared / "measured").items():
        speeds = published.predict_speeds(foundry_runs, published.get_data_sheet_cluster(name))
        assert np.median(published.compute_relative_errors(foundry_runs, speeds)) < 0.2


@pytest.mark.slow
def test_the_shipped_constants_are_the_fit(runs):
    fitted = published.predict_speeds(runs, published.build_cluster(published.fit_constants(runs)))
    assert np.median(np.abs(fitted / published.predict_speeds(runs, load_builtin_cluster("aws-p5")) - 1)) < 0.01


@pytest.mark.slow
def test_speed_estimates_generalize_to_a_held_out_model(runs):
    assert (
        np.median(
            published.compute_relative_errors(runs, published.predict_held_out_speeds(runs))[
                published.select_intra_node_runs(runs)
            ]
        )
        <= 0.1
    )
