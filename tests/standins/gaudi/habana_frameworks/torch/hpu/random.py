from gaudi_standin.kernels import generator as _generator


def get_rng_state(device="hpu"):
    return _generator.get_state()


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state(new_state, device="hpu"):
    _generator.set_state(new_state)


def set_rng_state_all(new_states):
    (state,) = new_states
    set_rng_state(state)


def manual_seed(seed):
    return _generator.manual_seed(int(seed))


def manual_seed_all(seed):
    manual_seed(seed)
