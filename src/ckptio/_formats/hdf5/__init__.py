"""HDF5, as Keras and h5py write it. h5py only lists a file, in a process of its own."""
