"""A model to fit, and a long call whose gradient is taken by finite differences."""

import numpy as np

import opserve


@opserve.op(trace=True)
def damped_wave(parameters, times):
    """A cosine that dies away. The parameters are its amplitude, decay rate, frequency and phase."""
    amplitude, decay, frequency, phase = parameters
    return amplitude * np.exp(-decay * times) * np.cos(frequency * times + phase)


@opserve.op(shape="(2)->(2)", timeout=3600, gradient="finite_differences")
def pendulum(state, *, seconds: int, progress: opserve.Progress):
    """A pendulum's angle and speed after some seconds. A gradient can't pass through SciPy's solver."""
    from scipy.integrate import solve_ivp  # here, so that the other examples start without it

    for second in range(seconds):
        solution = solve_ivp(lambda _, y: [y[1], -9.81 * np.sin(y[0])], (0, 1), state, rtol=1e-10, atol=1e-12)
        state = solution.y[:, -1]
        progress(second + 1, seconds)
    return state


@opserve.op(trace=True)
def reservoir(rain, *, capacity: float = 5):
    """Each day, half of the water flows out. What doesn't fit spills, and is lost."""
    level, outflow = 0.0, np.zeros(len(rain))
    for day in range(len(rain)):
        level += rain[day]
        if level > capacity:
            level = capacity
        outflow[day] = level / 2
        level -= outflow[day]
    return outflow


@opserve.op(trace=True)
def outbreak(rates, *, days: int = 100, people: float = 10_000):
    """The expected new cases on each day of an epidemic.

    Args:
        rates: the logarithms of the infection rate, the recovery rate and the first day's infected people.
        days: how long it is followed, in ten steps a day.
        people: how many can catch it.
    """
    infection, recovery, infected = np.exp(rates)
    susceptible, cases = people - infected, np.zeros(days)
    for step in range(10 * days):
        new = 0.1 * infection * susceptible * infected / people
        susceptible, infected = susceptible - new, infected + new - 0.1 * recovery * infected
        cases[step // 10] += new
    return cases


@opserve.op(trace=True)
def outbreak_misfit(rates, counted, *, people: float = 10_000):
    """How unlikely the counts are under `outbreak`: their negative Poisson log-likelihood, less a constant.

    Args:
        rates: as for `outbreak`.
        counted: the new cases that were seen on each day.
        people: how many can catch it.
    """
    expected = outbreak(rates, days=len(counted), people=people)
    return np.sum(expected - counted * np.log(expected))
