# GRACE (arXiv 2605.13130): a vision-language model trained on the best 20% and 5% of MMathCoT-1M.
# Hardware: one GPU of 80 GB.
# Values marked "ours" are stepsift's choices and not the paper's.
# The dataset's rows name image files: download and unpack those, then give --pool the local train.jsonl.
model.name: Qwen/Qwen3-VL-2B-Instruct
model.max_tokens: 16384  # ours
pool.paths: [hf://datasets/URSA-MATH/MMathCoT-1M/train.jsonl]
steps.split: auto  # ours
warmup.ratio: 0.05  # ours
warmup.batch_size: 64  # ours
grace.alpha: 0.7  # ours
select.method: grace
select.ratio: 0.2
study.arms: [selected, grace_5pct, random, random_5pct, sift, sift_5pct, full]  # ours, but for 20%, 5% and full
sft.epochs: 1  # ours
sft.batch_size: 128  # ours
sft.learning_rate: 1e-5  # ours
evaluate.max_new_tokens: 2048  # ours
