from gaudi_standin import graphs as _graphs


def is_lazy():
    return _graphs.LAZY
