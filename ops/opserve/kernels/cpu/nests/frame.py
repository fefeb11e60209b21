"""What a compiled nest shares with its caller: one table of words, and a function that it calls for help."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from opserve.base.errors import InvalidInput, OpserveError
from opserve.kernels.cpu.staging import I64, Cell, Condition, Int, Staged, building

HELP, REQUEST, DONE, TOTAL, FIRST_ROW, FAILURE = range(6)  # the first words
HASTY = 1 << 32  # the failure of a function that has multiplied plainly, and must not have
_FUEL = 20_000_000  # elements between two looks at signals


class Memory:
    """A block that is found through two words, its address and its size; or else one that never moves."""

    def __init__(self, slot: int | None = None) -> None:
        self.slot, self.accesses = slot, list[ir.Instruction]()
        self.kin = {self}  # those that it trades blocks with
        self.escapes = 0  # the times that its address has gone to other code than loads and stores
        self.latest: Any = None  # the element that this turn of a sweep has written


class Growth(NamedTuple):
    """A request for a larger block. The size that is wanted is in the slot's third word."""

    slot: int
    keeps_contents: bool


class Frame:
    def __init__(self, words: ir.Value) -> None:
        self.is_hasty = False  # see `haste`
        self._words, self.length = words, FAILURE + 1
        self.requests: list[Any] = [None]  # that one only lets signals be handled
        self.failures: list[tuple[type[OpserveError], str]] = []
        self.slots: dict[int, int] = {}  # each with the bytes that it needs from the start
        self.routines: dict[str, int] = {}  # of SciPy and NumPy, with the words for their addresses
        self._memories: list[Memory] = []
        self._table, self._exits = self.memory(), dict[Any, ir.Block]()
        self._fuel = Cell(Int.of(_FUEL))

    def reserve(self, count: int) -> int:
        self.length += count
        return self.length - count

    def _word(self, place: int) -> ir.Value:
        return building.get().gep(self._words, [I64(place)])

    def __getitem__(self, place: int) -> Int:
        self._table.accesses.append(loaded := building.get().load(self._word(place)))
        return Int(loaded)

    def __setitem__(self, place: int, value: Staged) -> None:
        self._table.accesses.append(building.get().store(Int.of(value).ir, self._word(place)))

    def routine(self, name: str) -> Int:
        return self[self.routines.setdefault(name, self.reserve(1))]

    def memory(self, slot: int | None = None) -> Memory:
        self._memories.append(memory := Memory(slot))
        return memory

    def new_slot(self) -> Memory:
        self.slots[slot := self.reserve(3)] = 0
        return self.memory(slot)

    def hold(self, memory: Memory, size: Staged, keeps_contents: bool = False) -> Int:
        """The address of a block of at least so many bytes."""
        slot = memory.slot
        assert slot is not None
        if isinstance(size, int):
            self.slots[slot] = max(self.slots[slot], size)
        else:
            memory.escapes += keeps_contents
            with building.get().if_then((self[slot + 1] < size).ir, likely=False):
                self[slot + 2] = size
                self.ask(Growth(slot, keeps_contents))
        return self[slot]

    def trade(self, first: Memory, second: Memory) -> None:
        assert first.slot is not None and second.slot is not None
        for a, b in (first.slot, second.slot), (first.slot + 1, second.slot + 1):
            self[a], self[b] = self[b], self[a]
        for memory in (kin := first.kin | second.kin):
            memory.kin, memory.escapes = kin, memory.escapes + 1

    def ask(self, request: Any) -> None:
        """If the caller fails at it, the function ends."""
        if request is not None:
            self.requests.append(request)
        self[REQUEST] = 0 if request is None else len(self.requests) - 1
        builder = building.get()
        helper = builder.inttoptr(self[HELP].ir, ir.FunctionType(I64, [self._words.type]).as_pointer())
        self._leave_unless(Int(builder.call(helper, [self._words])).equals(0), None)

    def check(self, holds: Condition | bool, problem: str, kind: type[OpserveError] = InvalidInput) -> None:
        if holds is not True:
            self._leave_unless(Condition(ir.IntType(1)(0)) if holds is False else holds, (kind, problem))

    def _leave_unless(self, holds: Condition, failure: Any) -> None:
        builder = building.get()
        if failure not in self._exits:
            self._exits[failure] = builder.append_basic_block()
            with builder.goto_block(self._exits[failure]):
                self.failures += [failure] if failure else []
                self[FAILURE] = len(self.failures) if failure else -1
                builder.ret_void()
        builder.cbranch(holds.ir, after := builder.append_basic_block(), self._exits[failure]).set_weights(
            [10_000, 1]
        )
        builder.position_at_end(after)

    def spend(self, work: Staged) -> None:
        self._fuel.value -= work

    def breathe(self) -> None:
        with building.get().if_then((self._fuel.value < 0).ir, likely=False):
            self._fuel.value = _FUEL
            self.ask(None)

    def finish(self) -> None:
        """Drop stores that nothing reads, and tell LLVM which accesses can't meet, as if their blocks held
        different types."""
        module = building.get().module
        root, tags = module.add_metadata(["blocks"]), dict[int, Any]()
        for memory in self._memories:
            if id(memory.kin) not in tags:
                kind = module.add_metadata([f"block {len(tags)}", root, I64(0)])
                tags[id(memory.kin)] = module.add_metadata([kind, kind, I64(0)])
            is_unread = memory.slot is not None and not memory.escapes
            if is_unread and all(isinstance(x, ir.StoreInstr) for x in memory.accesses):
                for access in memory.accesses:
                    access.parent.instructions.remove(access)
            for access in memory.accesses:
                access.set_metadata("tbaa", tags[id(memory.kin)])
            if memory.slot is not None:  # any of them may come to have any one's block
                self.slots[memory.slot] = max(self.slots[x.slot] for x in memory.kin if x.slot is not None)
