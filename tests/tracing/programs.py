"""Programs from thirty fields, as their authors write them. CASES gives each one's inputs for a size."""

import heapq
import math
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import arctan2, cos, hypot, sin, zeros
from scipy import integrate, interpolate, ndimage, optimize, signal, stats


def gate_rates(v):
    opening = 0.01 * (v + 55), 0.1 * (v + 40)
    alpha = [a / (1 - math.exp(-(v + shift) / 10)) for a, shift in zip(opening, (55, 40), strict=True)]
    alpha.append(0.07 * math.exp(-(v + 65) / 20))
    beta = [0.125 * math.exp(-(v + 65) / 80), 4 * math.exp(-(v + 65) / 18), 1 / (1 + math.exp(-v / 10 - 3.5))]
    return np.array(alpha), np.array(beta)


def nerve_voltage(current, conductance):
    v, gates, trace = -65.0, np.array([0.32, 0.05, 0.6]), zeros(len(current))
    for t, injected in enumerate(current):
        alpha, beta = gate_rates(v)
        gates += 0.01 * (alpha * (1 - gates) - beta * gates)
        n, m, h = gates
        sodium, potassium = conductance[0] * m**3 * h * (v - 50), conductance[1] * n**4 * (v + 77)
        v += 0.01 * (injected - sodium - potassium - conductance[2] * (v + 54.4))
        trace[t] = v
    return trace


def film_reflectance(index, thickness, *, wavelength: float):
    total = np.eye(2, dtype=complex)
    for n, d in zip(index, thickness, strict=True):
        phase = 2 * np.pi * n * d / wavelength
        total = total @ np.array([[cos(phase), 1j * sin(phase) / n], [1j * n * sin(phase), cos(phase)]])
    b, c = total @ np.array([1, 1.52])
    return abs((b - c) / (b + c)) ** 2


def truss_deflection(joints, areas):
    count = len(joints)
    bars = [(i, j) for i in range(count) for j in (i + 1, i + 2) if j < count]
    stiffness, load = np.zeros((2 * count, 2 * count)), np.zeros(2 * count)
    for area, (i, j) in zip(areas, bars, strict=True):
        dx, dy = joints[j] - joints[i]
        length = math.hypot(dx, dy)
        along = np.array([-dx, -dy, dx, dy]) / length
        free = [2 * i, 2 * i + 1, 2 * j, 2 * j + 1]
        stiffness[np.ix_(free, free)] += 1e3 * area / length * np.outer(along, along)
    load[-1] = -1.0
    return np.linalg.solve(stiffness[4:, 4:], load[4:])


class Pose(NamedTuple):
    x: float
    y: float
    heading: float

    def moved(self, forward, turn):
        heading = self.heading + turn
        if heading > math.pi:
            heading -= 2 * math.pi
        elif heading < -math.pi:
            heading += 2 * math.pi
        return Pose(self.x + forward * math.cos(heading), self.y + forward * math.sin(heading), heading)


def odometry(wheels, base):
    pose = Pose(0.0, 0.0, 0.0)
    for left, right in wheels:
        pose = pose.moved((left + right) / 2, (right - left) / base[0])
    return np.array(pose)


def rhumb_route(latitude, longitude):
    assert latitude.shape == longitude.shape, "a longitude for each latitude"
    phi, lam = np.radians(latitude), np.radians(longitude)
    stretch = np.diff(np.log(np.tan(np.pi / 4 + phi / 2)))
    east, north = np.diff(lam), np.diff(phi)
    east[east > np.pi] -= 2 * np.pi
    east[east < -np.pi] += 2 * np.pi
    return 6371 * hypot(north, north / stretch * east).sum(), np.degrees(arctan2(east, stretch)) % 360


def elo_ratings(margins, start):
    ratings = {team: start[place] for place, team in enumerate(("north", "east", "south", "west"))}
    teams = list(ratings)
    for game, margin in enumerate(margins):
        home, away = teams[game % 4], teams[(game + 1 + game // 4 % 3) % 4]
        expected = 1 / (1 + 10 ** ((ratings[away] - ratings[home]) / 400))
        change = 20 * math.log1p(abs(margin)) * ((1.0 if margin > 0 else 0.0) - expected)
        ratings[home] += change
        ratings[away] -= change
    return np.array([ratings[team] for team in teams])


def compressor(sound, settings):
    threshold, ratio, attack, release = settings
    out, envelope = np.empty_like(sound), 0.0
    for i in range(sound.size):
        level = 20 * math.log10(max(abs(sound[i]), 1e-6))
        excess = max(level - threshold, 0.0) * (1 - 1 / ratio)
        memory = attack if excess > envelope else release
        envelope = memory * envelope + (1 - memory) * excess
        out[i] = sound[i] * 10 ** (-envelope / 20)
    return out


@dataclass
class Battery:
    capacity: float
    efficiency: float
    charge: float = 0.0

    @property
    def room(self):
        return self.capacity - self.charge

    def exchange(self, surplus):
        if surplus >= 0:
            stored = min(surplus * self.efficiency, self.room)
            self.charge += stored
            return surplus - stored / self.efficiency
        drawn = min(-surplus, self.charge)
        self.charge -= drawn
        return surplus + drawn


def electricity_bill(sun, demand, design):
    battery, bill = Battery(design[0], design[1]), 0
    for surplus in sun - demand:
        net = battery.exchange(surplus)
        bill -= net * (0.08 if net > 0 else 0.31)
    return bill


BRACKETS = [(11_000, 0.10), (44_725, 0.12), (95_375, 0.22), (math.inf, 0.24)]


def tax_on(income):
    tax, floor = 0.0, 0.0
    for ceiling, rate in BRACKETS:
        if income <= ceiling:
            return tax + rate * (income - floor)
        tax += rate * (ceiling - floor)
        floor = ceiling
    raise ValueError("the income is not a number")


def take_home_pay(thousands):
    return np.array([x - tax_on(1000 * x) / 1000 for x in thousands])


def waiting_times(gaps, service, *, servers: int):
    free, clock, waits = [0.0] * servers, 0.0, []
    for gap, needed in zip(gaps, service, strict=True):
        clock += gap
        start = max(clock, heapq.heappop(free))
        heapq.heappush(free, start + needed)
        waits.append(start + needed - clock)
    return np.array(waits)


def inventory_cost(demand, policy):
    reorder_at, fill_to = policy
    stock, coming, cost = fill_to, deque([0.0, 0.0]), 0.0
    for wanted in demand:
        stock = stock + coming.popleft() - wanted
        position = stock + sum(coming)
        coming.append(fill_to - position if position < reorder_at else 0.0)
        cost += 0.2 * stock if stock > 0 else -3 * stock
    return cost / len(demand)


def page_rank(links, *, damping: float):
    moves = links / links.sum(axis=1, keepdims=True)
    rank = np.ones(len(links)) / len(links)
    for _ in range(1000):
        new = (1 - damping) / len(links) + damping * rank @ moves
        if np.linalg.norm(new - rank, 1) < 1e-14:
            return new
        rank = new
    raise RuntimeError("the ranks did not settle")


def shortest_roads(lengths):
    n = len(lengths)
    distance, done = np.full(n, np.inf), np.zeros(n, dtype=bool)
    distance[0] = 0
    while not done.all():
        town = int(np.argmin(np.where(done, np.inf, distance)))
        done[town] = True
        for other in range(n):
            if not done[other] and distance[town] + lengths[town, other] < distance[other]:
                distance[other] = distance[town] + lengths[town, other]
    return distance


def cluster_centres(points, *, k: int):
    centres = points[:k].copy()
    while True:
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        moved = np.array([points[labels == c].mean(axis=0) for c in range(k)])
        if np.allclose(moved, centres):
            return moved
        centres = moved


def partial_likelihood(times, covariates, beta):
    risk = covariates @ beta
    total = 0.0
    for i in np.argsort(times):
        if times[i] > 2.0:  # The study ended.
            break
        total += risk[i] - np.log(np.exp(risk[times >= times[i]]).sum())
    return total


def pipe_friction(reynolds, roughness):
    def factor(re):
        if re < 2300:
            return 64 / re
        x, before = 7.0, 0.0
        while abs(x - before) > 1e-13:
            x, before = -2 * math.log10(roughness[0] / 3.7 + 2.51 * x / re), x
        return x**-2

    return np.array(list(map(factor, 1000 * reynolds)))


def plastic_stress(strain, material):
    modulus, limit, hardening = (float(x) for x in material)
    state, stress = {"plastic": 0.0, "worked": 0.0}, np.zeros_like(strain)
    for step in range(strain.shape[0]):
        trial = modulus * (strain[step] - state["plastic"])
        over = abs(trial) - (limit + hardening * state["worked"])
        if over > 0:
            slip = over / (modulus + hardening)
            state["plastic"] += math.copysign(slip, trial)
            state["worked"] += slip
        stress[step] = modulus * (strain[step] - state["plastic"])
    return stress


def shell_range(launch, *, dt: float):
    speed, angle, drag = launch
    place, velocity = np.array([0.0, 1.0]), speed * np.array([math.cos(angle), math.sin(angle)])
    while place[1] > 0:
        last = place.copy()
        velocity -= dt * drag * np.linalg.norm(velocity) * velocity
        velocity[1] -= dt * 9.81
        place += dt * velocity
    return last[0] + (place[0] - last[0]) * last[1] / (last[1] - place[1])


def clipped_area(polygon, edge):
    kept = []
    for a, b in zip(polygon, np.roll(polygon, -1, axis=0), strict=True):
        here, there = a @ edge[:2] - edge[2], b @ edge[:2] - edge[2]
        if here <= 0:
            kept.append(a)
        if here * there < 0:
            kept.append(a + here / (here - there) * (b - a))
    if len(kept) < 3:
        return 0.0
    x, y = np.array(kept).T
    return 0.5 * abs(x @ np.roll(y, -1) - y @ np.roll(x, -1))


def qubit_energy(angles):
    state = np.zeros((2, 2, 2), dtype=complex)
    state[0, 0, 0] = 1
    for layer, (theta, phi) in enumerate(angles):
        c, s, qubit = np.cos(theta / 2), np.sin(theta / 2), layer % 3
        gate = np.array([[c, -s], [s * np.exp(1j * phi), c * np.exp(1j * phi)]])
        state = np.moveaxis(np.tensordot(gate, state, axes=(1, qubit)), 0, qubit)
        state[1] = state[1, ::-1].copy()
    odds = np.abs(state) ** 2
    return odds[:, 0].sum() - odds[:, 1].sum() + 0.5 * odds[..., 1].sum()


def tree_likelihood(tips, branches):
    def carried(partial, length):
        same = math.exp(-4 * length / 3)
        return same * partial + (1 - same) * partial.mean()

    def below(first, last):
        if last - first == 1:
            return carried(tips[first], branches[first])
        middle = (first + last) // 2
        return carried(below(first, middle) * below(middle, last), 0.1)

    return math.log(below(0, len(tips)).mean())


def values_of_states(rewards, moves):
    odds = moves / moves.sum(axis=-1, keepdims=True)
    value, change = np.zeros(len(rewards)), np.inf
    while change > 1e-13:
        change = 0
        for s in range(len(value)):
            best = max(rewards[s, a] + 0.3 * odds[s, a] @ value for a in range(rewards.shape[1]))
            change = max(change, abs(best - value[s]))
            value[s] = best
    return value


Reaction = namedtuple("Reaction", "uses makes")
MECHANISM = [Reaction(("A", "B"), ("C",)), Reaction(("C",), ("A", "B")), Reaction(("C", "C"), ("D",))]


def reactor_yield(constants, feed, *, steps: int):
    amount = dict(zip("ABCD", feed, strict=True))
    for _ in range(steps):
        change = defaultdict(float)
        for k, reaction in zip(constants, MECHANISM, strict=True):
            rate = k * math.prod(amount[name] for name in reaction.uses)
            for name in reaction.uses:
                change[name] -= rate
            for name in reaction.makes:
                change[name] += rate
        amount = {name: x + change[name] / steps for name, x in amount.items()}
    return amount["D"]


def monotone_doses(response):
    blocks = []
    for y in response:
        mean, count = y, 1
        while blocks and blocks[-1][0] > mean:
            earlier, weight = blocks.pop()
            mean, count = (earlier * weight + mean * count) / (weight + count), weight + count
        blocks.append((mean, count))
    return np.concatenate([np.full(count, mean) for mean, count in blocks])


def traffic_density(density, limit):
    if density.min() < 0 or density.max() > 1:
        raise ValueError(f"densities lie between 0 and 1, not {density.min():.2f} and {density.max():.2f}")
    road, time = np.pad(density, 1, mode="edge"), 0.0
    inside = road[1:-1]
    while time < 2:
        dt = min(0.9 / np.max(np.abs(limit * (1 - 2 * road))), 2 - time)
        flow = limit * road * (1 - road)
        flux = (flow[1:] + flow[:-1]) / 2 - limit * np.diff(road) / 2
        inside -= dt * np.diff(flux)
        road[0], road[-1] = road[-2], road[1]
        time += dt
    return inside


def acidity(acid, constants):
    def charge(ph, total):
        h = 10.0**-ph
        return h - 1e-14 / h - total * 10 ** -constants[0] / (10 ** -constants[0] + h)

    out = np.zeros(len(acid))
    for i, total in enumerate(acid):
        out[i] = optimize.brentq(charge, 0, 14, args=(total,), xtol=1e-14)
    return out


def heartbeat_energy(ecg, smoothing):
    b, a = signal.butter(2, [0.1, 0.4], btype="band")
    slope = np.gradient(signal.lfilter(b, a, ecg - ecg.mean()))
    energy = signal.lfilter([smoothing[0]], [1, smoothing[0] - 1], slope**2)
    energy[energy < 0.1 * energy.max()] = 0
    return energy


def drug_exposure(levels, *, hours: float):
    times = np.linspace(0, hours, len(levels))
    curve = interpolate.CubicSpline(times, np.log(levels))
    fine = np.linspace(0, hours, 41)
    area = integrate.simpson(np.exp(curve(fine)), x=fine)
    decay = -np.polyfit(times[-3:], np.log(levels[-3:]), 1)[0]
    if decay > 0:
        area += levels[-1] / decay
    return area


def corner_strength(image):
    smooth = ndimage.gaussian_filter(image, sigma=1.0)
    dy, dx = (ndimage.sobel(smooth, axis=axis) for axis in (0, 1))
    xx, xy, yy = (ndimage.uniform_filter(x, size=3) for x in (dx * dx, dx * dy, dy * dy))
    response = xx * yy - xy**2 - 0.05 * (xx + yy) ** 2
    return np.where(response > 0, response, 0)


def exam_ability(difficulty, credit):
    grid = np.linspace(-4, 4, 33)
    belief = stats.norm.pdf(grid)
    for hard, earned in zip(difficulty, credit, strict=True):
        right = stats.norm.cdf(grid, loc=hard)
        belief *= right**earned * (1 - right + 1e-9) ** (1 - earned)
        belief /= integrate.trapezoid(belief, grid)
    return integrate.trapezoid(grid * belief, grid)


def about(random, *values):
    return np.array(values) * random.uniform(0.9, 1.1, len(values))


def zigzag(random, n):
    return np.column_stack([np.arange(n), np.arange(n) % 2]) + random.uniform(-0.1, 0.1, (n, 2))


def ring(random, n):
    angles = 2 * np.pi * (np.arange(n) + random.uniform(0, 0.5, n)) / n
    return np.column_stack([cos(angles), sin(angles)])


# function: (the size that is timed, inputs and kwargs for a random generator and a size)
CASES = {
    nerve_voltage: (10_000, lambda r, n: ([r.uniform(5, 15, n), about(r, 120, 36, 0.3)], {})),
    film_reflectance: (
        2000,
        lambda r, n: ([r.uniform(1.4, 1.6, n), r.uniform(0.05, 0.2, n)], {"wavelength": 0.55}),
    ),
    truss_deflection: (100, lambda r, n: ([zigzag(r, n), r.uniform(1, 2, 2 * n - 3)], {})),
    odometry: (20_000, lambda r, n: ([r.uniform(0, 1, (n, 2)), about(r, 0.3)], {})),
    rhumb_route: (100_000, lambda r, n: ([r.uniform(-60, 60, n), r.uniform(-180, 180, n)], {})),
    elo_ratings: (20_000, lambda r, n: ([r.normal(0, 5, n), r.normal(0, 100, 4)], {})),
    compressor: (50_000, lambda r, n: ([r.normal(0, 0.4, n), about(r, -18, 4, 0.3, 0.85)], {})),
    electricity_bill: (
        50_000,
        lambda r, n: ([r.uniform(0, 4, n), r.uniform(0, 4, n), about(r, 2, 0.85)], {}),
    ),
    take_home_pay: (50_000, lambda r, n: ([r.uniform(5, 150, n)], {})),
    waiting_times: (50_000, lambda r, n: ([r.exponential(1, n), r.exponential(2.5, n)], {"servers": 3})),
    inventory_cost: (50_000, lambda r, n: ([r.gamma(2, 2, n), about(r, 8, 15)], {})),
    page_rank: (500, lambda r, n: ([r.random((n, n))], {"damping": 0.85})),
    shortest_roads: (300, lambda r, n: ([r.uniform(0.1, 5, (n, n))], {})),
    cluster_centres: (5000, lambda r, n: ([r.normal(size=(n, 2))], {"k": 2})),
    partial_likelihood: (
        2000,
        lambda r, n: ([r.exponential(1, n), r.normal(size=(n, 3)), r.normal(size=3)], {}),
    ),
    pipe_friction: (10_000, lambda r, n: ([r.uniform(0.5, 9, n), about(r, 0.01)], {})),
    plastic_stress: (50_000, lambda r, n: ([r.normal(size=n), about(r, 2, 1, 0.2)], {})),
    shell_range: (5000, lambda r, n: ([about(r, 10, 0.7, 0.02)], {"dt": 1 / n})),
    clipped_area: (10_000, lambda r, n: ([ring(r, n), about(r, 1, 0.5, 0.3)], {})),
    qubit_energy: (1000, lambda r, n: ([r.uniform(0, 3, (n, 2))], {})),
    tree_likelihood: (256, lambda r, n: ([r.uniform(0.5, 1.5, (n, 4)), r.uniform(0.05, 0.5, n)], {})),
    values_of_states: (200, lambda r, n: ([r.normal(size=(n, 2)), r.random((n, 2, n))], {})),
    reactor_yield: (10_000, lambda r, n: ([about(r, 1, 0.3, 0.5), about(r, 1, 0.8, 0.1, 0.1)], {"steps": n})),
    monotone_doses: (50_000, lambda r, n: ([np.linspace(0, 2, n) + r.normal(size=n)], {})),
    traffic_density: (100_000, lambda r, n: ([r.uniform(0.05, 0.95, n), about(r, 1.0)], {})),
    acidity: (1000, lambda r, n: ([r.uniform(0.01, 0.5, n), about(r, 4.76)], {})),
    heartbeat_energy: (100_000, lambda r, n: ([r.normal(size=n), about(r, 0.3)], {})),
    drug_exposure: (
        200,
        lambda r, n: ([np.exp(-np.linspace(0, 0.5 * n**0.5, n)) * r.uniform(9, 11, n)], {"hours": 12.0}),
    ),
    corner_strength: (500, lambda r, n: ([r.normal(size=(n, n + 1))], {})),
    exam_ability: (1000, lambda r, n: ([r.normal(size=n), r.uniform(0.1, 0.9, n)], {})),
}
