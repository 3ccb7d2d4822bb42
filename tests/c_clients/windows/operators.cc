// A library of custom operators that needs another library, and then throws.

#include <stdexcept>

const char *excuse();

extern "C" __declspec(dllexport) void *RegisterCustomOps(void *, const void *) {
    throw std::runtime_error(excuse());
}
