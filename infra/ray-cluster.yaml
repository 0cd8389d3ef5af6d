# A Ray cluster on machines that you reach by SSH: fill in the capitals, then `ray up infra/ray-cluster.yaml`.
# Score on it with `--set score.engine=ray --set ray.address=HEAD_IP:6379`, from the head or beside it.
# Whoever reaches Ray's ports can run code on these machines, so keep them on a private network.
cluster_name: stepsift

provider:
  type: local
  head_ip: HEAD_IP
  worker_ips: [WORKER_IP_1, WORKER_IP_2]

auth:
  ssh_user: SSH_USER
  # Ray copies this key to the head, which starts the workers with it. Use a key for these machines only.
  ssh_private_key: SSH_PRIVATE_KEY_PATH

min_workers: 2
max_workers: 2

# Every node needs Python 3.14 and the driver's version of stepsift. `python -m build --wheel` puts it into dist/.
file_mounts:
  ~/stepsift-dist: ./dist
  ~/stepsift-constraints.txt: ./constraints.txt

setup_commands:
  # `ray down`, `ray exec` and the commands below find `ray` through ~/.bashrc, which Ray sources first.
  - grep -qs stepsift-env ~/.bashrc || printf '\nexport PATH="$HOME/stepsift-env/bin:$PATH"\n' >> ~/.bashrc
  - python3.14 -m venv ~/stepsift-env
  - >-
    ~/stepsift-env/bin/pip install --constraint ~/stepsift-constraints.txt
    "$(ls -t ~/stepsift-dist/stepsift-*.whl | head -1)[ray]"
  - ~/stepsift-env/bin/pip install --force-reinstall --no-deps "$(ls -t ~/stepsift-dist/stepsift-*.whl | head -1)"

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
