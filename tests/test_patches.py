"""What we patch in torch can be pickled and copied as before, as Ray and submitit need."""

import copy
import pickle

import cloudpickle
import pytest
import torch.distributed as dist
from torch.distributed.nn.functional import _AllGather

import rankguard
from rankguard._hooks.ops import OPS
from tests import faults
from tests.jobs import run_job

FUNCTIONS = {
    "export": lambda: dist.destroy_process_group,
    "private": lambda: dist.distributed_c10d._new_process_group_helper,
    "method": lambda: dist.DeviceMesh.__init__,
    "static method": lambda: dist.DeviceMesh.from_group,
    "autograd function": lambda: _AllGather.forward,
    "pybind method": lambda: dist.Work.wait,
}
COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_patched_function_is_pickled_and_copied(name):
    def program(rank):
        function = FUNCTIONS[name]()
        return [copier(function).__name__ == function.__name__ for copier in COPIERS.values()]

    assert run_job(program, 1)[0].value == [True] * len(COPIERS)


def test_a_function_imported_before_the_guard_still_pickles():
    def program(rank):
        early = dist.destroy_process_group
        rankguard.enable()
        return [copier(early) is early for copier in COPIERS.values()]

    assert all(run_job(program, 1, unguarded=(0,))[0].value)


def test_a_pickle_of_a_patched_function_does_not_need_rankguard():
    def program(rank):
        return b"".join(cloudpickle.dumps(find()) for find in FUNCTIONS.values())

    assert b"rankguard" not in run_job(program, 1)[0].value


def test_every_op_with_slots_that_torch_has_is_in_the_table():
    assert faults.OPS_WITH_SLOTS
    assert set(faults.OPS_WITH_SLOTS) <= OPS.keys()
