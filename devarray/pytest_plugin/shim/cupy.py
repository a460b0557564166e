"""Found only under --devarray-as-cupy, where it makes `cupy` mean `devarray.cupy`."""

import devarray.cupy

devarray.cupy.stand_in()
