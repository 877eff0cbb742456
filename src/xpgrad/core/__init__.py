"""What everything else rests on: values, primitives, devices, arrays, cells and trees."""
