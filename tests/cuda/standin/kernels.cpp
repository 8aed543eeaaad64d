// The shipped source, unchanged. Only the headers that it finds are the stand-in's.
#include "backend/cuda/cuda.cu"
