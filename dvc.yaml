# stepsift's stages, in the order they run. `stepsift run` and `dvc repro` both follow this file.
# `meta.device` is what `stepsift run` reserves for a stage: `all` of the machine, or one arm's `slot`.
# `params` omits the settings that change only speed or memory use. You can add stages of your own.
stages:
  fingerprint:
    desc: Digest the inputs that DVC does not track, which are the pool, models, benchmarks, code and libraries.
    cmd: stepsift stage fingerprint
    always_changed: true
    outs:
      - .stepsift/fingerprints:
          cache: false

  quality_gate:
    desc: Check each new pool file against the pool's history.
    cmd: stepsift stage quality_gate
    deps:
      - .stepsift/fingerprints/quality_gate.json
    params: [pool.paths, pool.question, pool.options, pool.question_id, pool.response, pool.reasoning, pool.steps,
          pool.turns, pool.system, pool.gold, pool.option_reference, pool.decimal_comma, pool.teacher, pool.images,
          pool.ignore, pool.image_root, pool.fetch_urls, pool.max_image_pixels, pool.encoding, quality]
    outs:
      - artifacts/quality:
          persist: true

  ingest:
    desc: Read the pool into traces, and reject duplicates and benchmark questions.
    cmd: stepsift stage ingest
    deps:
      - .stepsift/fingerprints/ingest.json
      - artifacts/quality/quarantined.json
    params: [pool.paths, pool.question, pool.options, pool.question_id, pool.response, pool.reasoning, pool.steps,
          pool.turns, pool.system, pool.gold, pool.option_reference, pool.decimal_comma, pool.teacher, pool.images,
          pool.ignore, pool.image_root, pool.fetch_urls, pool.max_image_pixels, pool.encoding, clean,
          evaluate.benchmarks]
    outs:
      - artifacts/ingested.parquet
      - artifacts/ingest_rejected.parquet
      - artifacts/images
      - artifacts/sources.json

  validate:
    desc: Split each response into steps and tokens, and check the spans.
    cmd: stepsift stage validate
    deps:
      - .stepsift/fingerprints/validate.json
      - artifacts/ingested.parquet
      - artifacts/ingest_rejected.parquet
      - artifacts/images
    params: [steps, validation, chat, model.max_tokens]
    outs:
      - artifacts/traces.parquet
      - artifacts/spans.parquet
      - artifacts/rejected.parquet
      - artifacts/generation_limit.json

  sample:
    desc: Draw the warm-up sample, and keep it when the pool changes.
    cmd: stepsift stage sample
    deps:
      - artifacts/traces.parquet
    params: [seed, warmup.ratio, warmup.draw, score.engine]
    outs:
      - artifacts/warmup_sample:
          persist: true

  warmup:
    desc: Fine-tune the scorer on the sample.
    cmd: stepsift stage warmup
    meta: {device: all}
    deps:
      - .stepsift/fingerprints/warmup.json
      - artifacts/warmup_sample
    params: [seed, warmup.epochs, warmup.max_steps, warmup.batch_size, warmup.learning_rate, warmup.weight_decay,
          warmup.lora_rank, warmup.train_vision, warmup.dtype, warmup.ratio, warmup.draw, chat, model.max_tokens]
    outs:
      - artifacts/scorer

  score:
    desc: Run the scorer over the traces that have no signals yet.
    cmd: stepsift stage score
    meta: {device: all}
    deps:
      - .stepsift/fingerprints/score.json
      - artifacts/spans.parquet
      - artifacts/scorer
    params: [score.dtype, score.local_lp, score.local_lp_window]
    outs:
      - artifacts/signals.parquet
      - artifacts/scoring.json

  debias:
    desc: Turn the signals into scores.
    cmd: stepsift stage debias
    deps:
      - .stepsift/fingerprints/debias.json
      - artifacts/traces.parquet
      - artifacts/spans.parquet
      - artifacts/rejected.parquet
      - artifacts/signals.parquet
      - artifacts/warmup_sample
    params: [grace, aslec]
    outs:
      - artifacts/steps.parquet
      - artifacts/scores.parquet
      - artifacts/fit.json

  select:
    desc: Select the subset, and the traces of each arm.
    cmd: stepsift stage select
    deps:
      - .stepsift/fingerprints/select.json
      - artifacts/sources.json
      - artifacts/traces.parquet
      - artifacts/spans.parquet
      - artifacts/signals.parquet
      - artifacts/scores.parquet
      - artifacts/fit.json
    params: [seed, select, study]
    outs:
      - artifacts/selection.parquet
      - artifacts/subset.jsonl
      - artifacts/arms

  sft:
    desc: Fine-tune the base model on one arm. Ids are content hashes, so they stand for the traces.
    matrix:
      arm: ${study.arms}
      seed: ${study.seeds}
    cmd: stepsift stage sft ${item.arm} ${item.seed}
    meta: {device: slot}
    deps:
      - .stepsift/fingerprints/sft.json
      - artifacts/arms/${item.arm}-${item.seed}.parquet
    params: [sft.epochs, sft.max_steps, sft.batch_size, sft.learning_rate, sft.weight_decay, sft.lora_rank,
          sft.train_vision, sft.dtype, sft.model, sft.revision, chat, model.max_tokens]
    outs:
      - artifacts/models/${item.arm}-${item.seed}

  evaluate_base:
    desc: Run the base model on the benchmarks.
    cmd: stepsift stage evaluate
    meta: {device: slot}
    deps:
      - .stepsift/fingerprints/evaluate.json
      - artifacts/generation_limit.json
    params: [evaluate.benchmarks, evaluate.max_questions, evaluate.instruction, evaluate.max_new_tokens,
          evaluate.samples, evaluate.temperature, evaluate.top_p, evaluate.dtype, evaluate.grader,
          evaluate.server_command, evaluate.harness_command, evaluate.harness_metric, chat, model.max_tokens]
    outs:
      - artifacts/evaluations/base

  evaluate:
    desc: Run one arm's model on the benchmarks.
    matrix:
      arm: ${study.arms}
      seed: ${study.seeds}
    cmd: stepsift stage evaluate ${item.arm} ${item.seed}
    meta: {device: slot}
    deps:
      - .stepsift/fingerprints/evaluate.json
      - artifacts/generation_limit.json
      - artifacts/arms/${item.arm}-${item.seed}.parquet
      - artifacts/models/${item.arm}-${item.seed}
    params: [evaluate.benchmarks, evaluate.max_questions, evaluate.instruction, evaluate.max_new_tokens,
          evaluate.samples, evaluate.temperature, evaluate.top_p, evaluate.dtype, evaluate.grader,
          evaluate.server_command, evaluate.harness_command, evaluate.harness_metric, chat, model.max_tokens]
    outs:
      - artifacts/evaluations/${item.arm}-${item.seed}

  report:
    desc: Compare the arms, and write the report.
    cmd: stepsift stage report
    deps:
      - .stepsift/fingerprints/report.json
      - artifacts/sources.json
      - artifacts/traces.parquet
      - artifacts/rejected.parquet
      - artifacts/spans.parquet
      - artifacts/signals.parquet
      - artifacts/steps.parquet
      - artifacts/scores.parquet
      - artifacts/fit.json
      - artifacts/selection.parquet
      - artifacts/subset.jsonl
      - artifacts/arms
      - artifacts/evaluations
    params: [seed, model, chat, clean, steps, warmup.ratio, grace, aslec, select, study, sft.model]
    outs:
      - artifacts/report.html
      - artifacts/plots
      - artifacts/data_card.md
    metrics:
      - artifacts/metrics.json
