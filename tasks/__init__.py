"""The stages' bodies. The stage `NAME` of dvc.yaml is the function `run_NAME` of the module `NAME`.

Paths are under a workspace's `artifacts/`. `workspace/pipeline.yaml` declares them, with each stage's settings.

Stage         Reads                               Writes
fingerprint   pool, models, benchmarks, code      ../.stepsift/fingerprints/
quality_gate  pool, quality/                      quality/
ingest        pool, benchmarks, quality/          ingested.parquet, ingest_rejected.parquet, images/, sources.json
validate      ingested.parquet, tokenizer         traces.parquet, spans.parquet, rejected.parquet, generation_limit.json
sample        traces.parquet                      warmup_sample/
warmup        warmup_sample/, base model          scorer/
score         spans.parquet, scorer/              signals.parquet, scoring.json
debias        signals.parquet, traces.parquet     steps.parquet, scores.parquet, fit.json
select        scores.parquet, traces.parquet      selection.parquet, subset.jsonl, arms/
sft           arms/ARM-SEED.parquet, base model   models/ARM-SEED/
evaluate      models/ARM-SEED/, benchmarks        evaluations/ARM-SEED/, evaluations/base/
report        selection.parquet, evaluations/     report.html, metrics.json, plots/, data_card.md
"""
