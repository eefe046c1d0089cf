#include "bindings.h"

#include "sampling/greedy_head.h"
#include "sampling/sampler.h"

namespace headrace {

void bind_sampling(nb::module_& m) {
  nb::class_<Draw>(m, "Draw")
      .def(nb::init<>())
      .def_rw("given", &Draw::given, nb::arg().none())
      .def_rw("logprobs", &Draw::logprobs, nb::arg().none())
      .def_rw("candidates", &Draw::candidates)
      .def_rw("bias", &Draw::bias)
      .def_rw("history", &Draw::history)
      .def_rw("prompt_length", &Draw::prompt_length)
      .def_rw("repetition_penalty", &Draw::repetition_penalty)
      .def_rw("frequency_penalty", &Draw::frequency_penalty)
      .def_rw("presence_penalty", &Draw::presence_penalty)
      .def_rw("banned", &Draw::banned)
      .def("allow", [](Draw& draw, nb::bytes bits) { draw.allowed.assign(bits.c_str(), bits.size()); })
      .def_rw("temperature", &Draw::temperature)
      .def_rw("min_p", &Draw::min_p)
      .def_rw("top_k", &Draw::top_k)
      .def_rw("top_p", &Draw::top_p)
      .def_rw("seed", &Draw::seed)
      .def_rw("position", &Draw::position);
  nb::class_<Drawn>(m, "Drawn")
      .def_ro("token", &Drawn::token)
      .def_ro("logprob", &Drawn::logprob)
      .def_ro("rank", &Drawn::rank)
      .def_ro("top_ids", &Drawn::top_ids)
      .def_ro("top_logprobs", &Drawn::top_logprobs);
  m.def("check_draws", &check_draws);
  m.def("are_plain_greedy", &are_plain_greedy);
  m.def("sample", &sample, WithoutGil());
  nb::class_<GreedyHead>(m, "GreedyHead")
      .def(nb::init<std::shared_ptr<Linear>>())
      .def("tokens", &GreedyHead::tokens, WithoutGil());
}

}  // namespace headrace
