workloads:
  - model: models.py:encoder
  - model: models.py:conv_net
  - model: models.py:partly_in_pytorch
  - model: models.py:assorted
