"""An exam for `tevent.diagnose`: real training runs, healthy or with one planted fault each."""
