class Oddities:
    is_odd: bool
    has_nonfinite_loss: bool
    def highest_usual(self, name: str) -> float: ...
