"""What torchrun starts. Each worker imports PyTorch once, then forks one rank for each pool.

So a new pool costs no import, and a test can kill a rank without torchrun ending the others.
"""

import _thread
import faulthandler
import gc
import importlib
import inspect
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Client

import pytest  # noqa: F401  (every test module needs it)
import torch
import torch.distributed as dist

import epmoe  # noqa: F401  (likewise)


def main(address):
    index = int(os.environ["RANK"])
    children = []
    gc.freeze()  # or a rank's first full collection copies every page that holds an object
    with Client(address) as driver:
        driver.send(index)
        while True:
            try:
                pool = driver.recv()
            except (EOFError, OSError):
                break
            if child := os.fork():
                children.append(child)
                continue
            driver.close()
            try:
                serve(index, pool)
            except KeyboardInterrupt:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                leave()
    for child in children:
        os.waitpid(child, 0)


def serve(index, pool):
    log = os.open(f"{pool['address']}.{index}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    driver = Client(pool["address"])
    driver.send(index)
    tasks = queue.SimpleQueue()
    threading.Thread(target=listen, args=(driver, tasks), daemon=True).start()
    device = join_group(index, pool)

    from harness.rank import Rank

    groups = {}
    while True:
        folder, module, name, world, transport, arguments = pickle.loads(tasks.get())
        try:
            if world not in groups:
                members = list(range(world))
                group = None if world == pool["size"] else dist.new_group(members)
                groups[world] = group, dist.new_group(members, backend="gloo")
            result = None
            if index < world:
                if folder not in sys.path:
                    sys.path.append(folder)
                body = inspect.unwrap(getattr(importlib.import_module(module), name))
                args, kwargs = pickle.loads(arguments)
                rank = Rank(index, world, device, transport, *groups[world])
                result = body(rank, *args, **kwargs)
                rank.synchronize()
            answer = pickle.dumps((True, result))
        except KeyboardInterrupt:
            raise
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        if device.type == "cuda" and torch.cuda.memory_reserved() > 2**29:
            torch.cuda.empty_cache()  # other pools may share the card
        sys.stdout.flush()
        driver.send_bytes(answer)


def join_group(index, pool):
    size, backend, device = pool["size"], pool["backend"] or "gloo", torch.device("cpu")
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(size)
    if pool["device"] == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        gpus = pool["gpus"]
        if gpus >= size:
            backend = "nccl"
        else:
            os.environ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(100 // -(-size // gpus))
            os.environ["NCCL_HOSTID"] = f"rank-{index}"  # NCCL refuses two ranks of a GPU otherwise
        if not pool["mps"]:
            avoid_mps(f"{pool['address']}.no-mps")
        device = torch.device("cuda", index % gpus)
        torch.cuda.set_device(device)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(pool["address"], store)
    timeout = timedelta(minutes=5)
    dist.init_process_group(backend, store=store, rank=index, world_size=size, timeout=timeout)
    return device


def avoid_mps(folder):
    """Before CUDA starts. A process that finds no daemon's pipes gets a context of its own."""
    os.makedirs(folder, exist_ok=True)
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = folder
    os.environ.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
    if gpus := os.environ.get("EPMOE_TEST_GPUS_WITHOUT_MPS"):  # a daemon renumbers them
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus


def listen(driver, tasks):
    """Passes tasks on, and ends the rank when the driver hangs up, whatever it is doing."""
    try:
        while True:
            if task := driver.recv_bytes():
                tasks.put(task)
            else:
                faulthandler.dump_traceback()
    except (EOFError, OSError):
        _thread.interrupt_main()  # so that it launches no more kernels
        time.sleep(0.5 if torch.cuda.is_initialized() else 0)
        leave()


def leave():
    try:
        sys.stdout.flush()
        if torch.cuda.is_initialized():  # an exit with a kernel in flight breaks an MPS server
            faulthandler.dump_traceback_later(60, exit=True)
            torch.cuda.synchronize(int(os.environ["RANK"]) % torch.cuda.device_count())
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # unloading PyTorch takes a second
