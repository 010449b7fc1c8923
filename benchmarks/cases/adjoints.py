"""The recurrences and their adjoints as a Numba user would write them, batches on threads."""

import math

import numba
import numpy as np

from .recurrences import DT, GAMMA, STEPS

jit = numba.njit(error_model="numpy", fastmath={"contract"})
threaded = numba.njit(error_model="numpy", fastmath={"contract"}, parallel=True)


@jit
def garch(omega, alpha, beta, returns):
    omega, alpha, beta, n = omega.item(), alpha.item(), beta.item(), len(returns)
    variances, rest = np.empty(n), 1 - alpha - beta
    variance, total = omega / rest, 0.0
    for t in range(n):
        variances[t], square = variance, returns[t] ** 2
        total += math.log(variance) + square / variance
        variance = omega + alpha * square + beta * variance
    later = d_omega = d_alpha = d_beta = 0.0
    for t in range(n - 1, -1, -1):
        square, inverse = returns[t] ** 2, 1 / variances[t]
        d_omega += later
        d_alpha += later * square
        d_beta += later * variances[t]
        later = later * beta + inverse * (1 - square * inverse)
    start, scale = later * omega / rest**2, 0.5 / n
    d_omega += later / rest
    return total * scale, d_omega * scale, (d_alpha + start) * scale, (d_beta + start) * scale


@jit
def soft_dtw(cost):
    n, m = cost.shape
    best, weights = np.full((n + 1, m + 1), math.inf), np.empty((n, m, 3))
    best[0, 0], scale = 0.0, 1 / GAMMA
    for i in range(n):
        for j in range(m):
            a, b, c = best[i, j], best[i, j + 1], best[i + 1, j]
            least = min(a, b, c)
            a = math.exp((least - a) * scale)
            b = math.exp((least - b) * scale)
            c = math.exp((least - c) * scale)
            best[i + 1, j + 1] = cost[i, j] + least - GAMMA * math.log(a + b + c)
            share = 1 / (a + b + c)
            weights[i, j, 0], weights[i, j, 1], weights[i, j, 2] = a * share, b * share, c * share
    adjoint = np.zeros((n + 1, m + 1))
    adjoint[n, m] = 1.0
    for i in range(n - 1, -1, -1):
        for j in range(m - 1, -1, -1):
            g = adjoint[i + 1, j + 1]
            adjoint[i, j] += g * weights[i, j, 0]
            adjoint[i, j + 1] += g * weights[i, j, 1]
            adjoint[i + 1, j] += g * weights[i, j, 2]
    return best[n, m], adjoint[1:, 1:]


@jit
def orbit(start, mass):
    (x, y, vx, vy), mass, half = start, mass.item(), 0.5 * DT
    tape = np.empty((STEPS, 3))
    for t in range(STEPS):
        x, y = x + half * vx, y + half * vy
        square = x * x + y * y
        kick = mass * DT / (square * math.sqrt(square))
        tape[t, 0], tape[t, 1], tape[t, 2] = x, y, kick
        vx, vy = vx - kick * x, vy - kick * y
        x, y = x + half * vx, y + half * vy
    value = x * x + y * y + vx * vx + vy * vy
    gx, gy, gvx, gvy, g_mass = 2 * x, 2 * y, 2 * vx, 2 * vy, 0.0
    for t in range(STEPS - 1, -1, -1):
        x, y, kick = tape[t, 0], tape[t, 1], tape[t, 2]
        gvx, gvy = gvx + half * gx, gvy + half * gy
        g_kick = -(gvx * x + gvy * y)
        g_mass += g_kick * kick
        radial = g_kick * (-3 * kick / (x * x + y * y))
        gx, gy = gx - kick * gvx + radial * x, gy - kick * gvy + radial * y
        gvx, gvy = gvx + half * gx, gvy + half * gy
    return value, np.array([gx, gy, gvx, gvy]), g_mass / mass


@threaded
def _filter_bank(b, a, signal):
    count, n, zero = len(b), len(signal), np.float32(0)
    out, squares = np.empty((count, n), np.float32), np.empty(count, np.float32)
    d_b, d_a, scale = np.empty_like(b), np.empty_like(a), np.float32(2 / (count * n))
    for k in numba.prange(count):
        b0, b1, b2, a0, a1 = b[k, 0], b[k, 1], b[k, 2], a[k, 0], a[k, 1]
        first = second = total = zero
        for t in range(n):
            y = b0 * signal[t] + first
            first = b1 * signal[t] - a0 * y + second
            second = b2 * signal[t] - a1 * y
            out[k, t] = y
            total += y * y
        g_first = g_second = g_b0 = g_b1 = g_b2 = g_a0 = g_a1 = zero
        for t in range(n - 1, -1, -1):
            x, y = signal[t], out[k, t]
            g = scale * y - a1 * g_second - a0 * g_first
            g_b0, g_b1, g_b2 = g_b0 + g * x, g_b1 + g_first * x, g_b2 + g_second * x
            g_a0, g_a1 = g_a0 - g_first * y, g_a1 - g_second * y
            g_first, g_second = g, g_first
        squares[k] = total
        d_b[k, 0], d_b[k, 1], d_b[k, 2], d_a[k, 0], d_a[k, 1] = g_b0, g_b1, g_b2, g_a0, g_a1
    return squares, d_b, d_a


def filter_bank(b, a, signal):
    squares, *gradients = _filter_bank(b, a, signal)
    return squares.mean() / len(signal), *gradients


@threaded
def kepler(means, es):
    total, d_mean, d_e = 0.0, np.empty_like(means), np.empty_like(es)
    for i in numba.prange(len(means)):
        mean, e = means[i], es[i]
        x = mean + e * math.sin(mean)
        for _ in range(50):
            step = (x - e * math.sin(x) - mean) / (1 - e * math.cos(x))
            x -= step
            if abs(step) < 1e-12:
                break
        total += x
        d_mean[i] = 1 / (1 - e * math.cos(x))
        d_e[i] = math.sin(x) * d_mean[i]
    return total, d_mean, d_e


def bound(name, params, data):
    function = globals()[name]
    return lambda: function(*params, *data)
