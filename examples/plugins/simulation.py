"""A model to fit, and a long call whose gradient is taken by finite differences."""

import numpy as np

import opserve


@opserve.op(trace=True)
def damped_wave(parameters, times):
    """A cosine that dies away.

    Args:
        parameters: Its amplitude, decay rate, frequency and phase.
        times: Where to evaluate it.

    Example:
        damped_wave([2, 0.4, 3, 0], [0, 0.5, 1, 1.5, 2])
    """
    amplitude, decay, frequency, phase = parameters
    return amplitude * np.exp(-decay * times) * np.cos(frequency * times + phase)


@opserve.op(shape="(2)->(2)", timeout=3600, gradient="finite_differences")
def pendulum(state, *, seconds: int, progress: opserve.Progress):
    """A pendulum's angle and speed after some seconds. A gradient can't pass through SciPy's solver.

    Args:
        state: Its first angle, in radians, and its speed.
        seconds: How long it swings.

    Example:
        pendulum([0.5, 0], seconds=2)
    """
    from scipy.integrate import solve_ivp  # here, so that the other examples start without it

    for second in range(seconds):
        solution = solve_ivp(lambda _, y: [y[1], -9.81 * np.sin(y[0])], (0, 1), state, rtol=1e-10, atol=1e-12)
        state = solution.y[:, -1]
        progress(second + 1, seconds)
    return state


@opserve.op(trace=True)
def reservoir(rain, *, capacity: float = 5):
    """Each day, half of the water flows out. What doesn't fit spills, and is lost.

    Args:
        rain: The water that comes in on each day.
        capacity: The most that it holds.

    Example:
        reservoir([2, 9, 0, 0], capacity=4)
    """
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
        rates: The logarithms of the infection rate, the recovery rate and the first day's infected people.
        days: How long it is followed, in ten steps a day.
        people: How many can catch it.

    Example:
        outbreak([-1, -2, 1.5], days=100)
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
        rates: As for `outbreak`.
        counted: The new cases that were seen on each day.
        people: How many can catch it.

    Example:
        outbreak_misfit([-1, -2, 1.5], [2, 1, 3, 4, 4])
    """
    expected = outbreak(rates, days=len(counted), people=people)
    return np.sum(expected - counted * np.log(expected))
