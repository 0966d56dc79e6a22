from gaudi_standin import graphs as _graphs


class _GraphCompilation:
    def stats(self):
        count, each = len(_graphs.compiled), _graphs.MICROSECONDS_EACH
        return [("TotalNumber", count), ("TotalTime", count * each), ("AvgTime", each)]


class _CpuFallback:
    def stats(self):
        # Like the real one, it hands out the dict in which it goes on counting.
        return [("TotalNumber", _graphs.fallbacks.total()), ("FallbackOps", _graphs.fallbacks)]


def metric_global(name):
    return {"graph_compilation": _GraphCompilation(), "cpu_fallback": _CpuFallback()}.get(name)
