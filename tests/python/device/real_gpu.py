"""What double_gpu.py offers, on CUDA. Importing it must not start CUDA, since ranks are forked."""

import torch

TYPE = "cuda"
Event, Stream, stream = torch.cuda.Event, torch.cuda.Stream, torch.cuda.stream
current_stream, synchronize = torch.cuda.current_stream, torch.cuda.synchronize
reserved_bytes = torch.cuda.max_memory_allocated


def keep_busy(milliseconds):
    torch.cuda._sleep(milliseconds * 1_500_000)


def capture(body, replays):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=current_stream()):
        body()
    for _ in range(replays):
        graph.replay()
    synchronize()
