import torch
from thingsvision.core.extraction.torch import PyTorchExtractor
from timm.models.vision_transformer import VisionTransformer
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Images(Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(index))


vit = VisionTransformer(img_size=64, patch_size=8, embed_dim=192, depth=1, num_heads=3, mlp_ratio=2, num_classes=0)
extractor = PyTorchExtractor("vit", pretrained=False, device="cpu", model=vit, preprocess=lambda image: image,
                             model_parameters={"extract_cls_token": True})
features = extractor.extract_features(DataLoader(Images(), batch_size=8), module_name="norm", flatten_acts=False)
print(features.shape, f"spread {features.std(0).mean():.6f}")
