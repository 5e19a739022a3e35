"""Signal handlers as the operating system has them. Python's `signal` knows only its own."""

from posix.signal cimport sigaction, sigaction_t

cdef extern from *:
    """
    #include <errno.h>
    #include <signal.h>

    /* A tap notes a signal, and calls the handler that it replaced. A handler that is set later
       may go on calling the tap that it found, so each tap keeps its handler for good. */
    enum { TAPS = 8 };
    typedef void (*tap_function)(int, siginfo_t *, void *);
    static struct sigaction beneath[TAPS][NSIG];
    static volatile sig_atomic_t arrival_count, last_number, passed_on[NSIG];

    static void arrived(int tap, tap_function self, int number, siginfo_t *info, void *context) {
        const struct sigaction *next = &beneath[tap][number];
        struct sigaction current;
        int saved_errno = errno;
        passed_on[number] = !sigaction(number, NULL, &current) && current.sa_sigaction != self;
        last_number = number;
        arrival_count = (arrival_count + 1) & 0xffffff;
        errno = saved_errno;
        if (next->sa_flags & SA_SIGINFO)
            next->sa_sigaction(number, info, context);
        else
            next->sa_handler(number);
    }

    #define TAP(n) static void tap##n(int s, siginfo_t *i, void *c) { arrived(n, tap##n, s, i, c); }
    TAP(0) TAP(1) TAP(2) TAP(3) TAP(4) TAP(5) TAP(6) TAP(7)
    static const tap_function taps[TAPS] = {tap0, tap1, tap2, tap3, tap4, tap5, tap6, tap7};

    /* The tap that is in place, or -1. `action` becomes what would be there without it. */
    static int look_beneath(int number, struct sigaction *action) {
        sigaction(number, NULL, action);
        for (int tap = 0; tap < TAPS; tap++)
            if (action->sa_sigaction == taps[tap]) {
                *action = beneath[tap][number];
                return tap;
            }
        return -1;
    }

    static void set_tap(int number) {
        struct sigaction action;
        if (look_beneath(number, &action) >= 0) return;
        if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
        for (int tap = 0; tap < TAPS; tap++) {
            struct sigaction *slot = &beneath[tap][number];
            if (!slot->sa_handler || slot->sa_handler == action.sa_handler) {
                *slot = action;
                action.sa_sigaction = taps[tap];
                action.sa_flags |= SA_SIGINFO;
                sigaction(number, &action, NULL);
                return;
            }
        }
    }
    """
    int arrival_count, last_number
    int passed_on[]
    int look_beneath(int number, sigaction_t *action)
    void set_tap(int number)


cdef class Action:
    """What a signal does at this moment, taps aside."""

    cdef int _number
    cdef sigaction_t _action

    def __cinit__(self, int number):
        self._number = number
        look_beneath(number, &self._action)

    @property
    def address(self):
        return <size_t>self._action.sa_handler

    def restore(self):
        sigaction(self._number, &self._action, NULL)


def tap(int number):
    set_tap(number)


def untap(int number):
    cdef sigaction_t action
    if look_beneath(number, &action) >= 0:
        sigaction(number, &action, NULL)


def arrivals():
    return arrival_count


def last_arrival():
    return last_number


def was_passed_on(int number):
    return bool(passed_on[number])
