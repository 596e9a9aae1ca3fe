"""Tune and run each entry of a comparison. Each finished run is cached immediately."""

import logging
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from flower_base.errors import UserError, format_bullet_list
from flower_base.protocol.progress import ProgressCallback, ProgressEvent
from flower_base.storage.store import Record
from sim.cache import RunCache
from sim.compare.plan import ComparisonOptions, PlanEntry, create_plan
from sim.compare.results import ComparisonResult, MethodResult, Trial
from sim.method import run_timed
from sim.methods.fedavg.networks import load_model_factory
from sim.run import run
from sim.spec import invalidate_stale_dataset

log = logging.getLogger(__name__)


def run_comparison(options: ComparisonOptions, output_directory: Path, on_stage: ProgressCallback) -> ComparisonResult:
    """Run every entry. An entry that raises `UserError` is recorded as failed, and the others continue."""
    options = options.resolve_task()
    base_spec = options.create_base_spec()
    invalidate_stale_dataset(base_spec)
    cache = RunCache(output_directory / "runs")
    entries = create_plan(options)
    if options.model:
        load_model_factory(options.model)  # Reject an invalid factory before the first run.
    output_directory.mkdir(parents=True, exist_ok=True)
    seed_count = 1 if options.quick else options.seeds
    results = []
    for number, entry in enumerate(entries, 1):
        title = f"{entry.variant.title} {entry.sweep_label}".strip()
        log.info("%d of %d: %s", number, len(entries), title)
        try:
            results.append(_run_entry(entry, seed_count, cache, on_stage))
        except UserError as error:
            log.warning("%s did not run. %s", title, error)
            results.append(MethodResult(entry, failure=str(error)))
    if not any(result.trials for result in results):
        raise UserError(format_bullet_list("No method ran:", dict.fromkeys(result.failure for result in results)))
    return ComparisonResult(options, base_spec.load_dataset(), results)


def _run_entry(entry: PlanEntry, seed_count: int, cache: RunCache, on_stage: ProgressCallback) -> MethodResult:
    """Select the candidate with the lowest validation loss on seed 0, then run it with every seed."""
    first_trial = _run_trial(entry, entry.candidates[0], 0, cache, on_stage)
    if len(entry.candidates) > 1 and first_trial.validation_loss is None:
        log.warning("%s reports no validation loss, so it is not tuned.", entry.name)
        entry = replace(entry, candidates=entry.candidates[:1])
    tuning_trials = [_run_trial(entry, candidate, 0, cache, on_stage) for candidate in entry.candidates]
    losses = [inf if trial.validation_loss is None else trial.validation_loss for trial in tuning_trials]
    best_index = losses.index(min(losses))
    tuned_settings = entry.candidates[best_index] | tuning_trials[best_index].tuned_settings
    trials = [_run_trial(entry, tuned_settings, seed, cache, on_stage) for seed in range(seed_count)]
    return MethodResult(entry, tuned_settings, trials)


def _run_trial(
    entry: PlanEntry, candidate: dict[str, Any], seed: int, cache: RunCache, on_stage: ProgressCallback
) -> Trial:
    """Return the cached trial, and run it first if the cache lacks it. `candidate` may override `seed`."""
    settings = entry.spec.settings | {"seed": seed} | candidate
    spec = entry.spec.model_copy(update={"settings": settings})
    config = entry.variant.config.parse(settings)
    resolved_settings = config.model_dump(by_alias=True)
    record_name = cache.get_record_name(f"{entry.name}-{settings['seed']}", spec, resolved_settings)
    if record_name not in cache:
        candidate_label = "".join(f", {key}={value}" for key, value in candidate.items())
        on_stage(ProgressEvent(activity=f"Seed {seed}{candidate_label}"))
        fit = entry.variant.fit
        outcome = run_timed(lambda: fit(spec, config)) if fit else run(spec, on_stage).outcome
        if outcome.details.get("interrupted"):
            raise KeyboardInterrupt  # An interrupted run must not be cached as complete.
        trial = Trial.from_outcome(spec.load_dataset(), resolved_settings, outcome)
        cache.save(record_name, Record(trial.model_dump()))
    return Trial.model_validate(cache.load(record_name).meta)
