# ASLEC-casl (arXiv 2604.06834), as the authors' program (github.com/wangbing1416/ASLEC) computes it.
# Hardware: one GPU of 141 GB. For GPUs of 80 GB, add sft.processes=2 and sft.parallel=fsdp.
# Values marked "ours" are stepsift's choices and not the authors'.
# The paper keeps 5 of 20 candidates for each LIMO-v2 question. The dataset itself has one solution per question,
# so give --pool the candidates that your teachers wrote for its questions.
model.name: Qwen/Qwen3-4B-Base
model.max_tokens: 32768
pool.paths: [hf://datasets/GAIR/LIMO-v2]
clean.match_gold: true
steps.split: aslec
warmup.ratio: 0
aslec.intercept: true
aslec.per_teacher: true
aslec.opening_tokens: 2
select.method: casl
select.ratio: null
select.token_budget: null
select.per_question: 5
study.arms: [selected, drop, logp, sift, random]  # ours; the paper also compares drop and logp
sft.epochs: 6
sft.learning_rate: 5e-5
sft.weight_decay: 0.1
sft.lora_rank: 0
sft.batch_size: 32  # ours
evaluate.max_new_tokens: 30000  # ours
evaluate.samples: 8  # ours
