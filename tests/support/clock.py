import heapq
import itertools


class _Timer:
    def __init__(self, callback, arguments):
        self.callback = callback
        self.arguments = arguments
        self.cancelled = False

    def cancel(self):
        self.cancelled = True


class FakeClock:
    """An event loop whose time passes only when a test says so."""

    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()

    def time(self):
        return self.now

    def call_at(self, when, callback, *arguments):
        timer = _Timer(callback, arguments)
        heapq.heappush(self._due, (when, next(self._order), timer))
        return timer

    def call_soon(self, callback, *arguments):
        return self.call_at(self.now, callback, *arguments)

    def advance(self, seconds=0.0):
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            when, _, timer = heapq.heappop(self._due)
            self.now = max(self.now, when)
            if not timer.cancelled:
                timer.callback(*timer.arguments)
        self.now = end
