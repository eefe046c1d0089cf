// The Python module. It is built once for each instruction set.
#include "bindings.h"

NB_MODULE(HEADRACE_MODULE, m) {
  headrace::bind_runtime(m);
  headrace::bind_linear(m);
  headrace::bind_attention(m);
  headrace::bind_recurrent(m);
  headrace::bind_sampling(m);
}
