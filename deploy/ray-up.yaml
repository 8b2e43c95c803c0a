# A farm on AWS that starts machines when a campaign waits for them:  ray up deploy/ray-up.yaml
# Set both images and the two servers. The password goes to the head alone, as a PostgreSQL password file:
#   ray rsync-up deploy/ray-up.yaml ~/.pgpass /home/farm/.pgpass
# `ray up` sends your ~/.ray/auth_token to every node, and `ray dashboard` opens a tunnel to the dashboard.
cluster_name: farm
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

docker:
  image: registry.example.com/farm:latest # built from Dockerfile
  container_name: farm
  run_options: [--init, "--ulimit nofile=65536:65536"]
  head_run_options:
    - --env FARM_DATABASE=postgresql://farm@postgres.example.com/farm
    - --env MLFLOW_TRACKING_URI=http://mlflow.example.com:5000
  # Ray adds NVIDIA's runtime on a machine with a GPU, and that shows a container only the GPUs named here.
  worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      # Ray's default is Ubuntu 18.04, whose driver cannot run CUDA 13. This prints the id of a current machine image:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &machine ami-example
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  avx512:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, avx512: 1}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *machine
      CpuOptions: {CoreCount: 8, ThreadsPerCore: 1} # so that Ray's CPUs are cores, as a campaign's `threads` are
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *machine
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# Ray's defaults would install a nightly Ray.
setup_commands: []
head_setup_commands: [pip install --user boto3]

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
