"""Found only under --devarray-as-cupy, where it makes `cupy` mean `devarray.cupy`."""

from devarray.cupy._stand_in import install

install()
