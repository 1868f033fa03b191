"""FSDP2 moves weights to its mesh's device by itself, out of the stand-in's sight."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from ddp_tutorial.checking.patching import around
from strict_cuda.places import set_place


def follow_sharded_weights(gpus):
    @around(DeviceMesh, "__init__")
    def mesh(start, mesh, device_type, *args, **options):
        start(mesh, device_type, *args, **options)
        mesh.gpu = gpus.index_of(device_type)

    @around(FSDPParam, "_setattr_on_modules")
    def hand_to_layers(hand_over, sharded, weight):
        set_place(weight, getattr(sharded.mesh_info.mesh, "gpu", None))
        hand_over(sharded, weight)
