class Oddities:
    is_odd: bool
    has_nonfinite_loss: bool
