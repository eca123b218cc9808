import gc
import threading
from concurrent.futures import ThreadPoolExecutor

from triton.runtime.jit import JITCallable

from braid.ops.kernels import launch


def test_kernels_are_parsed_in_threads_whenever_garbage_is_collected():
    kernel, other = JITCallable(launch.launch), JITCallable(launch.gpu)
    main, parsed = threading.current_thread(), []

    def let_another_thread_parse(phase, _):
        if phase == "start" and threading.current_thread() is main and len(parsed) < 20:
            parsed.append(pool.submit(other.parse))
            threading.Event().wait(0.005)

    thresholds = gc.get_threshold()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        gc.callbacks.append(let_another_thread_parse)
        gc.set_threshold(20)
        try:
            tree = kernel.parse()
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(let_another_thread_parse)
    assert tree.body[0].name == "launch"
    assert {each.result().body[0].name for each in parsed} == {"gpu"}
