"""Early stopping and the refit of gossip training."""

import pytest

from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepReport
from flower_dmlp.schedule import TrainingSchedule


def run_schedule(losses, *, is_low_dimensional=False, **settings):
    """Report `losses`, repeating the last, until the schedule finishes. Return it and its directives."""
    schedule = TrainingSchedule.from_config(DmlpConfig(**settings))
    directives = []
    while not schedule.finished:
        directive = schedule.get_directive()
        directives.append(directive)
        loss = None if directive.refit else losses[min(schedule.round, len(losses) - 1)]
        report = StepReport(
            loss=1, validation_loss=loss, relative_weight_change=1, is_low_dimensional=is_low_dimensional
        )
        schedule.record_round(schedule.round + 1, {"a": report})
        schedule = TrainingSchedule.model_validate_json(schedule.model_dump_json())  # As a checkpoint does.
    return schedule, directives


def make_report(validation_loss, **fields):
    return StepReport(loss=1, validation_loss=validation_loss, **fields)


def test_search_stops_after_patience_and_selects_best_round():
    schedule, directives = run_schedule([3, 1, 2], patience=5, refit=False)
    assert (schedule.round, schedule.best_round) == (7, 2)
    assert not any(directive.refit for directive in directives)


def test_refit_starts_from_best_round_and_decays_learning_rate():
    _, directives = run_schedule([3, 1, 2], patience=5)
    refit_directives = directives[7:]
    assert {(directive.refit, directive.best_round) for directive in refit_directives} == {(True, 2)}
    scales = [directive.learning_rate_scale for directive in refit_directives]
    assert scales == sorted(set(scales), reverse=True)
    assert 0 < scales[-1] < scales[0] < 1


def test_refit_ends_within_max_rounds():
    schedule, directives = run_schedule([0.9**index for index in range(99)], max_rounds=40)
    assert schedule.round == 40
    assert directives[-1].refit


def test_max_rounds_of_one_runs_one_round():
    schedule, _ = run_schedule([1], max_rounds=1)
    assert (schedule.round, schedule.get_directive().best_round) == (1, 1)


def test_absence_of_weak_node_is_not_an_improvement():
    schedule = TrainingSchedule.from_config(DmlpConfig())
    schedule.record_round(1, {"a": make_report(1), "b": make_report(9)})
    schedule.record_round(2, {"a": make_report(3)})
    schedule.record_round(3, {})
    assert schedule.best_round == 1


def test_reset_discards_earlier_best_round():
    schedule = TrainingSchedule.from_config(DmlpConfig())
    schedule.record_round(1, {"a": make_report(1)})
    schedule.reset()
    schedule.record_round(2, {"b": make_report(5)})
    assert schedule.best_round == 2


def test_paper_preset_stops_when_all_weights_converge():
    schedule = TrainingSchedule.from_config(DmlpConfig(preset="paper", tolerance=0.01))
    converged = StepReport(loss=1, relative_weight_change=0.001)
    changing = StepReport(loss=1, relative_weight_change=0.1)
    schedule.record_round(1, {"a": converged, "b": changing})
    assert not schedule.finished
    schedule.record_round(2, {"a": converged, "b": converged})
    assert schedule.finished


@pytest.mark.parametrize(("row_count", "expected_best_round"), [(15, 1), (1500, 2)])
def test_small_improvement_needs_enough_validation_rows(row_count, expected_best_round):
    schedule = TrainingSchedule.from_config(DmlpConfig())
    schedule.record_round(1, {"a": make_report(1, validation_row_count=row_count)})
    schedule.record_round(2, {"a": make_report(0.9, validation_row_count=row_count)})
    assert schedule.best_round == expected_best_round


@pytest.mark.parametrize(
    "losses",
    [[3, 1], [3] * 8 + [1], [1, 0.98, 0.977, 0.974, 0.971, 0.967]],
    ids=["fast convergence", "initial plateau", "weak signal"],
)
def test_search_with_momentum_stops_three_rounds_after_last_improvement(losses):
    schedule, _ = run_schedule(losses, is_low_dimensional=True, refit=False)
    assert schedule.round == len(losses) + 3
