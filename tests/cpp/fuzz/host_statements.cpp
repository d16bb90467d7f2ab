// Statements in which the host reads or writes a tensor's memory, or lends a tensor its own.

#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <future>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "statements.h"
#include "trainer.h"

namespace stoker::fuzz {
namespace {

/// The elements that can be read in a row from a tensor's first.
int64_t run_length(const Tensor& tensor) { return tensor.is_contiguous() ? tensor.numel() : 1; }

std::vector<double> elements(const void* data, int64_t count) {
  const auto* first = static_cast<const double*>(data);
  return {first, first + count};
}

Tensor over(std::vector<double>& memory) {
  return torch::from_blob(memory.data(), {std::ssize(memory)}, torch::kDouble);
}

/// Differs from call to call, and from element to element.
void refill(const Trainer& t, std::vector<double>& memory) {
  for (double& each : memory) {
    each = std::sin(each + t.number() + t.call + static_cast<double>(&each - memory.data()));
  }
}

/// Compares the numbers as numbers, so that "-0" equals "0".
void note_printed(Trainer& t) {
  std::stringstream text;
  text << t.subject();
  std::vector<double> numbers;
  std::string rest;
  for (std::string word; text >> word;) {
    char* end = nullptr;
    const double number = std::strtod(word.c_str(), &end);
    if (*end == '\0') {
      numbers.push_back(number);
    } else {
      rest += " " + word;
    }
  }
  t.note(numbers, rest);
}

/// Calls `read` on the subject itself, with no op in between.
template <const void* (*read)(const Tensor&)>
void note_through(Trainer& t) {
  const Tensor subject = t.subject();
  t.note(elements(read(subject), run_length(subject)));
}

const void* typed(const Tensor& tensor) { return tensor.data_ptr<double>(); }
const void* untyped(const Tensor& tensor) { return tensor.data_ptr(); }
const void* typed_const(const Tensor& tensor) { return tensor.const_data_ptr<double>(); }
const void* untyped_const(const Tensor& tensor) { return tensor.const_data_ptr(); }
const void* of_storage(const Tensor& tensor) {
  return static_cast<const double*>(tensor.storage().data()) + tensor.storage_offset();
}

template <class Element>
void note_through_accessor(Trainer& t) {
  const Tensor subject = t.subject();
  if (subject.dim() == 2) {
    t.note(subject.accessor<Element, 2>()[subject.size(0) - 1][subject.size(1) - 1]);
  } else {
    const Tensor flat = subject.dim() == 1 ? subject : subject.unsqueeze(0);
    t.note(flat.accessor<Element, 1>()[flat.size(0) - 1]);
  }
}

const StatementKind kReads[] = {
    {"item", kInside, [](Trainer& t) { t.note(t.subject().sum().item<double>()); }},
    {"item_of_loss", only(kAfterForward, kAfterBackward, kAfterUpdate),
     [](Trainer& t) { t.note(t.loss.item<double>()); }},
    {"return_item", only(kAfterForward, kAfterUpdate),
     [](Trainer& t) { t.returned_number = t.loss.item<double>(); }},
    {"item_as_factor", kForward,
     [](Trainer& t) { t.value = t.value / (1 + t.subject().square().mean().item<double>()); }},
    {"branch_on_item", kForward,
     [](Trainer& t) {
       t.value = t.value.mean().item<double>() > kThreshold ? t.value.sin() : -t.value;
     }},
    {"skip_update_on_item", only(kUpdate),
     [](Trainer& t) { t.replaced = (t.loss > 1 + kThreshold).item<bool>(); }},
    {"equal", kInside,
     [](Trainer& t) { t.note(torch::equal(t.subject() > kThreshold, t.subject() > 1.1)); }},
    {"typed_data_ptr", kInside, note_through<typed>},
    {"untyped_data_ptr", kInside, note_through<untyped>},
    {"typed_const_data_ptr", kInside, note_through<typed_const>},
    {"untyped_const_data_ptr", kInside, note_through<untyped_const>},
    {"storage_data", kInside, note_through<of_storage>},
    {"accessor", kInside, note_through_accessor<double>},
    {"const_accessor", kInside, note_through_accessor<const double>},
    {"print", kInside, note_printed},
    {"save", kInside,
     [](Trainer& t) {
       const auto file = std::make_shared<std::stringstream>();
       torch::save(t.subject(), *file);
       t.at(kAfterCall, [&t, file] {
         Tensor loaded;
         torch::load(loaded, *file);
         t.show(loaded);
       });
     }},
    {"save_module", kInside,
     [](Trainer& t) {
       const auto file = std::make_shared<std::stringstream>();
       torch::save(t.net->last, *file);
       t.at(kAfterCall, [&t, file] {
         torch::serialize::InputArchive archive;
         archive.load_from(*file);
         Tensor loaded;
         archive.read("weight", loaded);
         t.show(loaded);
       });
     }},
    {"metadata", kInside,
     [](Trainer& t) {
       const Tensor subject = t.subject();
       t.note(t.net->last->weight._version());
       t.note(subject.is_leaf());
       t.note(subject.is_contiguous());
       t.note(subject.storage_offset());
       t.note(t.net->first->weight.grad().defined());
     }},
    {"whole_state", kInside, [](Trainer& t) { t.observe_state(); }},
    {"item_on_thread", kInside,
     [](Trainer& t) {
       const auto read = [subject = t.subject()] { return subject.detach().sum().item<double>(); };
       t.note(std::async(std::launch::async, read).get());
     }},
    {"pointer_on_thread", kInside,
     [](Trainer& t) {
       const auto read = [subject = t.subject()] { return *subject.const_data_ptr<double>(); };
       t.note(std::async(std::launch::async, read).get());
     }},
    {"nonzero", kInside,
     [](Trainer& t) {
       const Tensor indices = (t.subject() > kThreshold).nonzero();
       t.note(indices.size(0));
       t.show(indices);
     }},
    {"masked_select", kForward,
     [](Trainer& t) {
       t.value = t.value - t.value.masked_select(t.value > kThreshold).sum() / 16;
     }},
    {"index_by_mask", only(kAfterForward),
     [](Trainer& t) { t.loss = t.loss + t.value.index({t.value > kThreshold}).sum() / 16; }},
};

void take_weight_pointer(Trainer& t) { t.weight_pointer = t.net->last->weight.data_ptr<double>(); }
void take_buffer_accessor(Trainer& t) { t.buffer_accessor = t.buffer.accessor<double, 1>(); }

const StatementKind kRawMemory[] = {
    {"write_pointer", kInside, [](Trainer& t) { *t.subject().data_ptr<double>() += 0.1; }},
    {"scan_through_pointer", kForward,
     [](Trainer& t) {
       const Tensor sums = t.value.detach().sin().contiguous();
       auto* data = static_cast<double*>(sums.data_ptr());
       for (int64_t i = 1; i < sums.numel(); ++i) {
         data[i] += 0.5 * data[i - 1];
       }
       t.value = t.value + sums;
     }},
    {"fill_through_accessor", kForward,
     [](Trainer& t) {
       const Tensor made = torch::empty({kWidth}, torch::kDouble);
       auto accessor = made.accessor<double, 1>();
       for (int64_t i = 0; i < kWidth; ++i) {
         accessor[i] = t.number() / static_cast<double>(i + 1);
       }
       t.value = t.value * made;
     }},
    // The detached tensor keeps the memory alive, whatever becomes of the subject.
    {"read_earlier_pointer", kAnywhere,
     [](Trainer& t) {
       const Tensor owner = t.subject().detach();
       const double* data = owner.const_data_ptr<double>();
       t.later([&t, owner, data] { t.note(elements(data, run_length(owner))); });
     }},
    {"write_earlier_pointer", kAnywhere,
     [](Trainer& t) {
       const Tensor owner = t.subject().detach();
       t.later([owner, data = owner.data_ptr<double>()] { *data *= 0.5; });
     }},
    {"read_earlier_accessor", kInside,
     [](Trainer& t) {
       const Tensor sums = t.buffer.cos();
       const auto accessor = sums.accessor<double, 1>();
       sums.add_(t.subject().detach().sum());
       t.later([&t, sums, accessor] { t.note(accessor[1]); });
     }},
    {"read_lasting_pointer", kInside,
     [](Trainer& t) { t.note(elements(t.weight_pointer, kWidth * kOutputs)); },
     take_weight_pointer},
    {"write_lasting_pointer", kAnywhere, [](Trainer& t) { t.weight_pointer[1] *= 0.5; },
     take_weight_pointer},
    {"read_lasting_accessor", kInside,
     [](Trainer& t) {
       t.buffer.cos_();
       t.later([&t] { t.note((*t.buffer_accessor)[2]); });
     },
     take_buffer_accessor},
    {"write_lasting_accessor", kForward,
     [](Trainer& t) {
       t.value = t.value + t.buffer;
       t.later([&t] { (*t.buffer_accessor)[2] = std::sin(t.call); });
     },
     take_buffer_accessor},
    {"blob_refilled", kForward,
     [](Trainer& t) {
       t.value = t.flag() ? t.value + over(t.blob) : t.value * over(t.blob);
       t.later([&t] { refill(t, t.blob); });
     }},
    {"blob_cloned_twice", kForward,
     [](Trainer& t) {
       const Tensor blob = over(t.blob);
       const Tensor before = blob.clone();
       refill(t, t.blob);
       t.value = t.value * before + blob.clone();
     }},
    {"blob_freed", kForward,
     [](Trainer& t) {
       std::vector<double> memory(kWidth);
       refill(t, memory);
       // A sum saves nothing for the backward pass.
       t.value = t.value + over(memory);
       // So that a late read is found without the address sanitizer too.
       std::ranges::fill(memory, 100);
     }},
    {"blob_with_deleter", kForward,
     [](Trainer& t) {
       auto* memory = new std::vector<double>(kWidth);
       refill(t, *memory);
       const auto free = [memory](void*) { delete memory; };
       t.value = t.value * torch::from_blob(memory->data(), {kWidth}, free, torch::kDouble);
     }},
    {"blob_as_argument", only(kBeforeCall),
     [](Trainer& t) {
       t.x = over(t.blob).unsqueeze(0);
       t.y = t.y.narrow(0, 0, 1);
       t.later([&t] { refill(t, t.blob); });
     }},
    {"copy_to_blob", kInside,
     [](Trainer& t) {
       over(t.blob).copy_(t.subject().detach().mean());
       t.later([&t] { t.note(t.blob); });
     }},
    {"copy_to_local_blob", kInside,
     [](Trainer& t) {
       const Tensor subject = t.subject().detach();
       std::vector<double> memory(subject.numel());
       over(memory).view(subject.sizes()).copy_(subject);
       t.note(memory);
     }},
    {"blob_over_tensor", kInside,
     [](Trainer& t) {
       const Tensor alias = torch::from_blob(t.buffer.data_ptr(), {kWidth}, torch::kDouble);
       t.buffer.cos_();
       t.show(alias * 2);
     }},
};

}  // namespace

Kinds read_statements() { return kReads; }
Kinds raw_memory_statements() { return kRawMemory; }

}  // namespace stoker::fuzz
