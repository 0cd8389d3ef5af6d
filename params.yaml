# Seeds the held-out questions, the warm-up and the random control.
seed: 0

model:
  # Hub name or directory of the model that scores, or of a LoRA adapter.
  name: "data/demo/model"
  # Commit of a Hub model. `init` pins it, since new weights require rescoring every trace.
  revision: null
  # Reject conversations longer than this. Null means the model's context length.
  max_tokens: null

pool:
  # Files, directories, globs or hf:// datasets that hold the traces.
  paths: ["data/demo/pool.jsonl"]
  # Column of the question or conversation, dotted if nested. Several are joined. Empty means detect.
  question: []
  # Column of a question's options, or one column for each option. Empty means detect.
  options: []
  # Column whose equal values mark one question. Null compares prompts, ignoring system prompts.
  question_id: null
  # Columns of the responses, dotted if nested. Each gives one candidate or a list. Empty means detect.
  response: []
  # Column of reasoning that is stored apart from the response. Null means detect.
  reasoning: null
  # Column that holds the response as a list of steps. Null means detect.
  steps: null
  # Which assistant turns of a conversation become traces: the last that carries loss, or all that do.
  turns: "last"
  # Column of the system prompt. Null means detect.
  system: null
  # Column of the right answer. Null means detect.
  gold: null
  # Whether integer golds are an option's text or its index from 0 or 1, if several fit. Null means detect.
  option_reference: null
  # Whether golds use a decimal comma, as in 7,5. Null detects it in semicolon-separated files.
  decimal_comma: null
  # Column that names the model that wrote the response. Null means detect.
  teacher: null
  # Column of image paths or bytes. Null means detect.
  images: null
  # Columns that are never detected as a question, gold, label or anything else. Exports keep them.
  ignore: []
  # Directory that image paths are relative to, tried before the directory of the file that names them.
  image_root: null
  # Download the images that rows name by an http or https URL.
  fetch_urls: false
  # Reject traces with a larger image.
  max_image_pixels: 50000000
  # Encoding of the pool's text files, such as cp1252 or utf-16.
  encoding: "utf-8"
  # Fraction of the questions that `init` holds out when it is given no benchmark.
  held_out_share: 0.1
  # Maximum number of questions that `init` holds out.
  max_held_out: 500

quality:
  # What a new file that fails a check does: fail the run, stay out of the pool, or enter it with a warning.
  on_failure: "fail"
  # Pool files that enter despite a failed check: names, globs, or NAME@DIGEST for one version.
  accept: []
  # Pool files to leave out: names, globs, or NAME@DIGEST for one version.
  quarantine: []
  # How far the rejected, truncated, looping or refusing share of new rows may exceed the history's.
  max_share_increase: 0.2
  # The factor by which the median response may be longer or shorter than in every earlier batch.
  max_length_ratio: 3.0
  # The largest distance of the responses' byte frequencies from the nearest earlier batch's.
  max_drift: 0.5

clean:
  # Decontamination: reject traces whose question is a copy of one in `evaluate.benchmarks`.
  benchmark_overlap: true
  # Reject traces whose question and response are both nearly those of another trace, by MinHash.
  near_duplicates: false
  # Minimum Jaccard similarity of word 3-grams for two texts to be near duplicates.
  near_duplicate_similarity: 0.8
  # Reject traces whose final answer is not the gold answer. Traces with no gold are kept.
  match_gold: false

steps:
  # How a response is split into steps: auto, paragraph, line, sentence, marker or aslec.
  split: "auto"

chat:
  # The chat template's thinking mode, if it has one. Null enables it if any trace has reasoning.
  thinking: null
  # Variables for the chat template, such as {reasoning_effort: high}.
  template_arguments: {}

validation:
  # Fail if a larger fraction of the traces is invalid. Duplicates and held-out questions do not count.
  max_rejected_share: 0.5

warmup:
  # Passes over the traces.
  epochs: 4.0
  # Train for exactly this many optimizer steps, repeating the traces as needed. Overrides epochs.
  max_steps: null
  # Traces in one optimizer step, over all processes.
  batch_size: 16
  # Peak learning rate of AdamW. Null derives it from the parameter count.
  learning_rate: 0.003
  # AdamW's weight decay. Biases and normalization weights are exempt.
  weight_decay: 0.1
  # Rank of the LoRA adapters. 0 trains all parameters.
  lora_rank: 0
  # Also train the vision encoder and its projector.
  train_vision: false
  # Precision of the matrix products. auto is bfloat16 where the hardware supports it natively.
  dtype: "float32"
  # Tokens in one forward pass; it does not change the gradient. Null derives it from the device's memory.
  pack_tokens: null
  # Data-parallel processes, one per GPU.
  processes: 1
  # With several processes, ddp replicates the model on each GPU and fsdp shards it over them.
  parallel: "ddp"
  # Interval between the checkpoints from which an interrupted training resumes.
  checkpoint_minutes: 10.0
  # Fraction of the pool that the scorer is fine-tuned on first. 0 skips the warm-up.
  ratio: 0.05
  # Change this number to draw a new sample from the current pool, and so retrain the scorer.
  draw: 0

score:
  # Precision of the forward pass. auto is bfloat16 where the hardware supports it natively.
  dtype: "auto"
  # local uses this machine's cores or GPUs; ray uses Ray Data actors; none skips the forward pass.
  engine: "local"
  # Attention backend. auto takes the fastest that passes its self-check; any other value forces one.
  attention: "auto"
  # Also compute local_lp, which costs several more passes.
  local_lp: false
  # Number of preceding segments that local_lp conditions on.
  local_lp_window: 4

ray:
  # HOST:PORT of a cluster that this machine is a node of. Null starts Ray on this machine, on loopback.
  address: null
  # Number of model replicas. Null means one per GPU, or one per cpus_per_worker cores.
  workers: null
  # Number of cores that each replica reserves.
  cpus_per_worker: 1

grace:
  # Weight of a step's alignment with the answer, against its alignment with earlier steps.
  alpha: 0.7

aslec:
  # Fit casl with an intercept, as the authors' program does. Their formula has none.
  intercept: true
  # Fit casl for each teacher apart, as the authors' program does.
  per_teacher: false
  # How many tokens open a step, for first, drop and casl. The authors' program takes 2.
  opening_tokens: 1

select:
  # sift (eligibility, best candidate, coverage), a paper's method, vote, or a control such as random.
  method: "sift"
  # Replaces the score with which sift ranks candidates: a method, column, SQL expression or module:function.
  candidate_score: null
  # Replaces method: keep the highest values of a column, an SQL expression or a module:function.
  by: null
  # An SQL condition on the pool's columns and the scores. Only traces that satisfy it are considered.
  where: null
  # The defects that make a trace ineligible for sift.
  exclude: ["truncated", "looping", "refusal", "wrong_by_gold", "wrong_by_vote"]
  # Fraction of the valid traces to keep. Null means 0.2, unless another budget is set.
  ratio: null
  # Number of traces to keep.
  count: null
  # Keep traces until their response tokens reach this number.
  token_budget: null
  # Keep at most this many candidates of each question.
  per_question: null
  # Columns, such as source or topic. Without a quota, each combination of values keeps its fraction of the pool.
  quota_by: []
  # Keep at most this many traces for each value of quota_by.
  quota: null
  # Quotas that override quota for single values, such as {algebra: 500}, or {algebra/3: 50} for two columns.
  quotas: {}
  # Semantic deduplication: drop a question whose embedding has a higher cosine than this with another's.
  max_similarity: null
  # A file of example questions. The budget goes to the questions nearest to them, and not to all topics.
  targets: null

study:
  # Subsets to train on: selected, a method, a control or a variant, with an optional budget as in grace_5pct.
  arms: ["selected", "random"]
  # Arms of your own, each with its values of select, such as {reward: {by: reward, where: verified}}.
  variants: {}
  # Each arm is trained once per seed. A verdict needs at least two.
  seeds: [0, 1, 2]

sft:
  # Passes over the traces.
  epochs: 4.0
  # Train for exactly this many optimizer steps, repeating the traces as needed. Overrides epochs.
  max_steps: null
  # Traces in one optimizer step, over all processes.
  batch_size: 16
  # Peak learning rate of AdamW. Null derives it from the parameter count.
  learning_rate: 0.003
  # AdamW's weight decay. Biases and normalization weights are exempt.
  weight_decay: 0.1
  # Rank of the LoRA adapters. 0 trains all parameters.
  lora_rank: 0
  # Also train the vision encoder and its projector.
  train_vision: false
  # Precision of the matrix products. auto is bfloat16 where the hardware supports it natively.
  dtype: "float32"
  # Tokens in one forward pass; it does not change the gradient. Null derives it from the device's memory.
  pack_tokens: null
  # Data-parallel processes, one per GPU.
  processes: 1
  # With several processes, ddp replicates the model on each GPU and fsdp shards it over them.
  parallel: "ddp"
  # Interval between the checkpoints from which an interrupted training resumes.
  checkpoint_minutes: 10.0
  # Hub name or directory of the model to train. Null means model.name.
  model: null
  # Commit of sft.model.
  revision: null

evaluate:
  # Files of questions with gold answers.
  benchmarks: ["data/demo/test.jsonl"]
  # Evaluate on a fixed random sample of this many questions of each benchmark. Null means all.
  max_questions: null
  # Text added after each benchmark question, such as a request to box the answer.
  instruction: ""
  # A generation of this length is truncated and counts as wrong. Null derives it from the pool's lengths.
  max_new_tokens: null
  # The k of mean@k and pass@k: answers sampled for each question, besides the greedy one.
  samples: 0
  # Temperature of the sampled answers.
  temperature: 0.6
  # Nucleus of the sampled answers.
  top_p: 0.95
  # Precision of local generation. auto is bfloat16 where the hardware is fast at it.
  dtype: "auto"
  # Processes for local generation, each with a copy of the model. Null means one a GPU, or one on a CPU.
  processes: null
  # Your function that grades a generation, as FILE.py:function or module:function. Null uses the built-in one.
  grader: null
  # Starts an OpenAI-compatible server to generate with: vllm serve {model} --host {host} --port {port}.
  server_command: null
  # The number of concurrent requests to the server.
  server_requests: 64
  # Runs an external harness, such as lm_eval, that evaluates {model} and writes per-question results to {output}.
  harness_command: null
  # The per-question metric to read from lm_eval, as METRIC or METRIC,FILTER. Null means each task's first.
  harness_metric: null

tracking:
  # Name of the MLflow experiment and of the registered model.
  name: "stepsift-demo"
  # How far a new champion's mean accuracy may be below that of the best champion so far.
  accuracy_margin: 0.0
  # Unless it is more accurate, its reference loss may exceed an earlier champion's by at most this fraction.
  loss_margin: 0.05
