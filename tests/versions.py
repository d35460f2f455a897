"""What the installed torch can do."""

import inspect

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol

CAN_KEEP_ORDER = "sort_ranks" in inspect.signature(dist.new_group).parameters
FSDP_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
FUNCTIONAL_CALLS_HAVE_GRADIENTS = hasattr(funcol, "all_gather_single")
GLOO_HAS_ALL_OPS = torch.__version__ >= "2.12"
GLOO_CAN_BE_LAZY = "lazy_init" in dist.ProcessGroupGloo.create_device.__doc__
NCCL_SYNC_CALLS_HAVE_NO_WORK = torch.__version__ >= "2.8"
PIPELINES_RUN_ON_GLOO = torch.__version__ >= "2.8"
REDUCE_OP_IS_VISIBLE = torch.__version__ >= "2.8"
STORE_HAS_QUEUES = hasattr(dist.Store, "queue_pop")
STORE_TAKES_A_SOCKET = torch.__version__ >= "2.8"
