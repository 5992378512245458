"""GPU timing that every benchmark shares."""

import statistics

import torch

ROTATION_BYTES = 512 << 20  # ten times an H100's L2, so that it serves none of the data


def describe_machine():
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def copies_to_rotate(bytes_each):
    return max(2, -(-ROTATION_BYTES // bytes_each))


def capture(calls):
    """A CUDA graph of these calls, after a first run that compiles whatever they need."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    stream.synchronize()
    return graph


def race(contenders, rounds=11):
    """Median microseconds per call, for {name: [calls]}.

    Each list replays as one graph. The graphs take turns, and each turn starts with an untimed
    replay, so that all meet the same clocks and power limit.
    """
    graphs = {name: capture(calls) for name, calls in contenders.items()}
    events = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    del graphs
    torch.cuda.empty_cache()
    return {
        name: statistics.median(a.elapsed_time(b) for a, b in pairs) * 1e3 / len(contenders[name])
        for name, pairs in events.items()
    }


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
